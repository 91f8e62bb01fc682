"""Ways to find and press the parts of the page."""

from support.chromium import expect


def row(page, branch):
    return page.get_by_role("treeitem").filter(has=page.get_by_title(branch, exact=True))


def details(page, branch):
    row(page, branch).locator(".name").click()
    return page.locator("#details")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def give_name(page, name="Ann"):
    """Answers the question that comes with a browser's first decision."""
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")


def remember_name(page, url):
    page.evaluate("(url) => localStorage.setItem(`tellask name ${url}/`, 'Ann')", url)


def approve(within):
    button(within, "Approve").click()
    give_name(getattr(within, "page", within))


def open_timeline(page):
    if page.size == "phone":
        button(page, "Timeline").click()


def open_runs(page):
    if page.size == "phone":
        button(page, "Runs").click()


def expect_status(page, status):
    expect(page.locator("#status")).to_have_text(status)


def message_box(within):
    return within.get_by_role("textbox", name="Message")
