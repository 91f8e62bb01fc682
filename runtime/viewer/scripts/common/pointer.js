// Tells a click that was aimed at a button from one that hits it because the page has changed under a resting mouse.

/** @type {PointerEvent | null} */
let lastMove = null;

/** @param {PointerEvent} event */
const hasRested = (event) => event.clientX === lastMove?.clientX && event.clientY === lastMove.clientY;

addEventListener("pointermove", (event) => {
  if (!hasRested(event)) lastMove = event;
});

/**
 * Returns a test of the button's clicks. It fails for the first after the button has come to the mouse.
 * @param {HTMLElement} button
 * @returns {(click: MouseEvent) => boolean}
 */
export function watchAim(button) {
  let cameByItself = false;
  button.onpointerenter = (event) => {
    cameByItself = event.pointerType === "mouse" && hasRested(event) && lastMove?.target !== button;
  };
  return (click) => {
    const isAimed = !cameByItself || click.detail === 0; // A key's click has no count.
    cameByItself = false;
    return isAimed;
  };
}
