"""Entities and schedules: what loads, which root it gets, and what each mistake is told."""

import json
from datetime import timedelta

import jsonschema
import pytest
import yaml

from tellask import LLM, Entity, Function, Schedule, Topology, TopologyError, load
from tellask.topology.check.warnings import warnings_of
from tellask.topology.export.drawing import dot, mermaid
from tellask.topology.export.file_schema import file_schema
from tellask.topology.export.summary import summary_of

STEPS = '''
def work(ctx, input): ...
def count(ctx, input: int): ...
def ask_user(question: str):
    """Ask."""
'''
SHOP = """
agents:
  checkout:   {kind: function, run: "steps:work", asks: [stock], tells: [customer]}
  stock:      {kind: entity, agent: keep_stock, any_key: true, keep: 30d}
  keep_stock: {kind: function, run: "steps:work"}
  customer:   {kind: entity, agent: assistant}
  assistant:  {kind: llm, asks: [stock], tells: [customer]}
schedules:
  digest: {entity: customer, key: 7, message: {topics: [a]}, cron: 0 9 * * *, timezone: Europe/Oslo}
"""
USER = "user: {kind: entity, agent: bot}"
KEYED = "user: {kind: entity, agent: bot, key: task.user}"
BOT = "bot: {kind: llm}"
SELF_TELLING = "bot: {kind: llm, tells: [user]}"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entities")
    (folder / "steps.py").write_text(STEPS)

    def read(text, form="yaml"):
        (path := folder / f"t.{form}").write_text(text)
        return load(path)

    return read


def agents(*lines):
    """A file whose agents start on line 2. A line that starts with `root:` is at the top level."""
    return "agents:\n" + "".join(f"{'' if line.startswith('root:') else '  '}{line}\n" for line in lines)


def scheduled(**keys):
    """A file whose schedule has the given keys first, from line 6."""
    keys |= {
        key: value for key, value in {"entity": "user", "key": "a", "cron": "0 9 * * *"}.items() if key not in keys
    }
    return agents(USER, BOT) + "schedules:\n  daily:\n" + "".join(f"    {key}: {keys[key]}\n" for key in keys)


def assert_refused(read, text, line, phrase):
    with pytest.raises(TopologyError) as caught:
        read(text)
    [problem] = caught.value.problems
    assert phrase in problem.message
    assert (problem.file.endswith("t.yaml"), problem.line) == (True, line)


def work(ctx, input): ...


def test_a_shop_loads_with_its_root_entities_and_schedules(read):
    topology = read(SHOP)
    assert topology.root == "checkout"
    assert topology.entities == {
        "stock": Entity(agent="keep_stock", any_key=True, keep=30 * 86_400.0),
        "customer": Entity(agent="assistant"),
    }
    assert topology.schedules == {
        "digest": Schedule(
            entity="customer", key="7", message={"topics": ("a",)}, cron="0 9 * * *", timezone="Europe/Oslo"
        )
    }
    copy = topology.replace(name="copy")
    assert (copy.agents, copy.schedules) == (topology.agents, topology.schedules)
    assert read(json.dumps(yaml.safe_load(SHOP)), "json").schedules == topology.schedules


def test_a_topology_of_entities_has_no_root_until_it_gets_an_agent():
    topology = Topology(
        agents={"user": Entity(agent="bot", keep=timedelta(hours=1)), "bot": LLM(tells=["user"])},
        schedules={"daily": Schedule(entity="user", key=7, cron="0 9 * * *")},
    )
    assert (topology.root, topology.replace(name="other").root) == ("", "")
    assert repr(topology) == "<Topology 'topology': no root, 2 agents>"
    assert (topology.entities["user"].keep, topology.schedules["daily"].key) == (3600.0, "7")
    assert topology.replace(agents={**topology.agents, "front": Function(run=work, asks=["user"])}).root == "front"


@pytest.mark.parametrize(
    ("lines", "root"),
    [
        ([KEYED, BOT], ""),
        ([KEYED, BOT, "root: user"], "user"),
        (["main: {kind: entity, agent: bot, key: input.id, timeout: 5}", BOT], "main"),
        (["main: {kind: entity, agent: bot}", BOT], ""),
        (["user: {kind: entity, agent: main}", "main: {kind: llm, tells: [user]}"], ""),
        ([KEYED, "bot: {kind: llm, calls: [user]}"], ""),
        ([KEYED, "bot: {kind: sequence, steps: [user]}"], ""),
        ([KEYED, BOT, "front: {kind: map, agent: user}"], "front"),
        ([KEYED, BOT, "front: {kind: llm, hands_off_to: [user], asks: [user]}"], "front"),
        ([KEYED, BOT, "outer: {kind: entity, agent: user}"], ""),
        ([USER, BOT, "front: {kind: llm, calls: [bot]}"], "front"),
        ([USER, BOT, "main: {kind: llm}", "other: {kind: llm}"], "main"),
        ([USER, "bot: {kind: llm, calls: [aide]}", "aide: {kind: llm, hands_off_to: [bot], tells: [user]}"], ""),
        ([USER, "bot: {kind: function, run: steps:work, asks: [user], tells: [user, user]}"], ""),
    ],
)
def test_the_root_is_found_among_the_agents_outside_entities(read, lines, root):
    assert read(agents(*lines)).root == root


@pytest.mark.parametrize(
    ("lines", "line", "phrase"),
    [
        (["user: {kind: entity, agent: bott}", BOT], 2, "there is no agent 'bott'; did you mean 'bot'?"),
        (["user: {kind: entity, handler: bot}", BOT], 2, "did you mean 'agent'?"),
        (["user: {kind: entity, agent: user, key: input}"], 2, "only pass a message on, user -> user"),
        ([USER, BOT, "a: {kind: llm}", "b: {kind: llm}"], 1, "'root' is missing, and it could be 'a' or 'b'"),
        ([USER, BOT, "root: user"], 4, "has no 'key', so nothing says which user to ask here"),
        ([USER, BOT, "a: {kind: sequence, steps: [user]}"], 4, "has no 'key'"),
        ([USER, BOT, "a: {kind: llm, calls: [user]}"], 4, "or list it under 'asks'"),
        ([USER, BOT, "a: {kind: llm, hands_off_to: [user]}"], 4, "has no 'key'"),
        ([USER, BOT, "a: {kind: entity, agent: user}"], 4, "has no 'key'"),
        ([KEYED, BOT, "a: {kind: llm, asks: [usr]}"], 4, "there is no entity 'usr'; did you mean 'user'?"),
        ([KEYED, BOT, "a: {kind: llm, tells: [bot]}"], 4, "it handles the messages of 'user', so name that"),
        ([BOT, "main: {kind: function, run: steps:work, asks: [bot]}"], 3, "list it under 'calls'"),
        ([KEYED, BOT, "a: {kind: llm, asks: [user, user]}"], 4, "listed twice"),
        ([KEYED, BOT, "a: {kind: llm, asks: [user], tools: [steps:ask_user]}"], 4, "two tools named 'ask_user'"),
        (
            [KEYED.replace("user:", f"{'u' * 60}:"), BOT, f"a: {{kind: llm, asks: [{'u' * 60}], tells: [{'u' * 60}]}}"],
            4,
            "the tool tell_NAME may have 64 characters; shorten this name to 59",
        ),
        ([USER, BOT, "a: {kind: llm, asks: [user]}"], 4, "'a' can run in a run of the root 'a'"),
        ([USER, SELF_TELLING, "a: {kind: map, agent: bot}"], 3, "'bot' can run in a run of the root 'a'"),
        ([USER, SELF_TELLING, "a: {kind: llm, hands_off_to: [bot]}"], 3, "or 'any_key: true' if the model"),
        ([USER, SELF_TELLING, "root: bot"], 3, "can run in a run of the root 'bot'"),
        ([USER, SELF_TELLING, "team: {kind: entity, agent: bot}"], 3, "can run inside the entity 'team'"),
        (
            [USER, SELF_TELLING, "team: {kind: entity, agent: a}", "a: {kind: llm, calls: [bot]}"],
            3,
            "can run inside the entity 'team'",
        ),
        ([USER, BOT, "main: {kind: llm}", "a: {kind: llm, asks: [user]}"], 5, "'a' does not run inside 'user'"),
        (["user: {kind: entity, agent: bot, kye: task.id}", BOT, "a: {kind: llm, calls: [user]}"], 2, "mean 'key'?"),
    ],
)
def test_a_mistake_between_agents_gets_one_message(read, lines, line, phrase):
    assert_refused(read, agents(*lines), line, phrase)


def entity_with(keys):
    return agents(f"user: {{kind: entity, agent: bot, {keys}}}", BOT)


@pytest.mark.parametrize("key", ["retry: {}", "timeout: 5", "save_as: x", "result: output.x", "placement: ray"])
def test_the_common_keys_need_a_place_where_the_entity_stands(read, key):
    text = entity_with(f"key: input.id, {key}")
    assert_refused(read, text + "  a: {kind: llm, asks: [user]}\n", 2, "move it to the handler 'bot'")
    assert read(text + "  a: {kind: sequence, steps: [user]}\n").root == "a"


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ("key: input.id, any_key: true", "'key' decides which entity a caller reaches"),
        ("key: 007", """write a fixed key as "'007'\""""),
        ("key: global", """write a fixed key as "'global'\""""),
        ("key: 1.10", """write a fixed key as "'1.10'\""""),
        ("key: 10-3", "'10-3' gives the key '7'"),
        ("key: true", "write 'any_key: true'"),
        ("key: inptu.id", "did you mean 'input'?"),
        ("key: round", "unknown name 'round'; there are input, task and state"),
        ("key: \"''\"", "cannot be empty"),
        ("max_mailbox: 0", "must be at least 1"),
        ("keep: 0", "must be above 0"),
        ("keep: -1", "must be above 0"),
        ("keep: 30 days", "such as 30d, or a number of seconds, not the text '30 days'"),
        ("keep: 3M", "m (minutes)"),
        ("keep: 1:30", "such as 30d"),
        ("keep: true", "not true"),
        ("keep: .inf", "expected a number"),
    ],
)
def test_a_mistake_in_an_entity_gets_one_message(read, keys, phrase):
    assert_refused(read, entity_with(keys), 2, phrase)


@pytest.mark.parametrize("key", ["input", "7", "\"'007'\"", "task.team ~ '/' ~ state.user"])
def test_a_key_is_any_expression_over_the_callers_values(read, key):
    assert read(entity_with(f"key: {key}")).entities["user"].key == key.strip('"')


@pytest.mark.parametrize(
    ("keep", "seconds"), [("30", 30), ("0.5", 0.5), ("90s", 90), ("5m", 300), ("1.5h", 5400), ("2w", 1_209_600)]
)
def test_keep_becomes_seconds(read, keep, seconds):
    entity = read(entity_with(f"keep: {keep}")).entities["user"]
    assert (entity.keep, type(entity.keep), entity.keep_seconds) == (seconds, float, seconds)


@pytest.mark.parametrize("key", ["007", "7", "1.10", "no", "true", "0x1F", "2027-01-01"])
def test_a_schedules_key_stays_as_typed(read, key):
    assert read(scheduled(key=key)).schedules["daily"] == Schedule(entity="user", key=key, cron="0 9 * * *")


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"cron": "*/5 * * * *"}, "text that starts with * must be in quotes"),
        ({"cron": "* * * * *"}, "text that starts with * must be in quotes"),
        ({"cron": "0 25 * * *"}, "schedules.daily.cron: the cron line '0 25 * * *' has a bad hour"),
        ({"cron": "0 9 31 4 *"}, "never fires"),
        ({"timezone": "NO"}, "there is no time zone 'NO'; use an IANA name"),
        ({"timezone": "Oslo"}, "did you mean 'Europe/Oslo'?"),
        ({"tz": "UTC"}, "did you mean 'timezone'?"),
        ({"key": ""}, "expected text, not nothing"),
        ({"key": "''"}, "cannot be empty"),
        ({"key": "[a]"}, "must be text, an integer or a UUID"),
        ({"entity": "usr"}, "did you mean 'user'?"),
        ({"entity": "bot"}, "it handles the messages of 'user'"),
    ],
)
def test_a_mistake_in_a_schedule_gets_one_message(read, keys, phrase):
    assert_refused(read, scheduled(**keys), 6, phrase)


@pytest.mark.parametrize(
    ("schedule", "phrase"),
    [
        (
            "a: {entity: user, key: a, message: 1, cron: 0 9 * * 1,5}",
            "a cron line that holds a comma must be in quotes",
        ),
        ("a b: {entity: user, key: a, message: 1, cron: 0 9 * * *}", "cannot name a schedule"),
        ("a: {entity: user, key: a, message: hi, cron: 0 9 * * *}", "handler 'bot': Expected `int`, got `str`"),
        ("a: {entity: user, key: a, cron: 0 9 * * *}", "Expected `int`, got `null`"),
    ],
)
def test_a_mistake_in_a_schedule_on_one_line_gets_one_message(read, schedule, phrase):
    text = agents(USER, "bot: {kind: function, run: steps:count}") + f"schedules:\n  {schedule}\n"
    assert_refused(read, text, 5, phrase)


def test_misindented_schedules_are_told_where_they_belong(read):
    text = agents(USER, BOT, "schedules:", "  a: {entity: user, key: a, cron: 0 9 * * *}")
    assert_refused(read, text, 4, "it belongs at the top")


def test_agents_may_be_named_like_the_keys_of_entities(read):
    text = agents("schedules: {kind: sequence, steps: [key, keep]}", "key: {kind: llm}", "keep: {kind: llm}")
    assert read(text).root == "schedules"


def test_the_schema_knows_entities_and_schedules():
    validator = jsonschema.Draft7Validator(file_schema())
    validator.validate(yaml.safe_load(SHOP))
    assert not validator.is_valid(yaml.safe_load(SHOP.replace("30d", "a month")))


def test_entities_and_schedules_are_drawn_and_counted(read):
    topology = read(SHOP)
    lines = {line.strip() for line in mermaid(topology).splitlines()}
    assert lines >= {
        'n1[("stock<br/>(entity)")]',
        'n1 -->|"each message"| n2',
        'n0 -.->|"asks"| n1',
        'n5 -->|"tells 7"| n3',
    }
    assert r'n5 [label="digest\n(schedule)\n0 9 * * * Europe/Oslo", shape=note];' in dot(topology)
    assert summary_of(topology) == "5 agents (2 entities), 1 schedule"


def test_a_topology_without_a_root_is_drawn_and_counted(read):
    topology = read(agents(USER, BOT))
    assert "stroke-width" not in mermaid(topology)
    assert "penwidth" not in dot(topology)
    assert summary_of(topology) == "2 agents (1 entity), no root"


def test_a_handoff_to_an_entity_warns_that_its_model_misses_the_conversation(read):
    [warning] = warnings_of(read(agents(KEYED, BOT, "a: {kind: llm, hands_off_to: [user]}")))
    assert "'bot' will not see the conversation" in warning
