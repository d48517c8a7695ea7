import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.recipe import keys
from tuner.recipe.loading import from_data, load

ONE = {
    "stage": "ppo",
    "output_dir": "o",
    "model": {"name_or_path": "a/b"},
    "data": {"train": "c/d"},
    "reward": {"model": "e/f"},
}
SEVERAL = {name: ONE[name] for name in ("output_dir", "model", "data")} | {
    "lora": {},
    "stages": [{"stage": "sft", "train": {"max_steps": 9}}, {"stage": "reward"}, {"stage": "ppo"}],
}


def test_an_override_beats_the_file_and_is_blamed_for_its_own_mistakes(write, refusal):
    file = write(
        "r.yaml", "{stage: sft, output_dir: o, model: {name_or_path: a}, data: {train: b}, train: {epochs: 3}}"
    )
    assert load(file, ["train.epochs=5"]).stages["sft"].train.epochs == 5
    assert refusal(load, file, ["train.epochs=0"]) == "command line: train.epochs: must be more than 0, not 0"


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.system=Be brief: a=b # c", "Be brief: a=b # c"),
        ("data.system=[INST] hello", "[INST] hello"),
        ("data.system='null'", "null"),
        ("model.revision=1e10", "1e10"),
        ("lora.target_modules=[q_proj, v_proj]", ["q_proj", "v_proj"]),
        ("lora.target_modules=.*(q|v)_proj", ".*(q|v)_proj"),
        ("data.columns={prompt: question}", {"prompt": "question"}),
        ("data.train.0.weight=2", 2),
        ("train.report_to=none", []),
        ("train.save_minutes=null", None),
    ],
)
def test_a_value_is_read_as_its_key_needs(recipe, override, value):
    assert keys.get(recipe(override), keys.split(override.partition("=")[0])) == value


def test_a_mapping_merges_into_a_section(recipe):
    lora = recipe("lora.r=4", "lora={alpha: 2}").lora
    assert (lora.r, lora.alpha) == (4, 2)


def test_an_override_displaces_the_files_other_way_to_say_it():
    data = ONE | {"train": {"gradient_accumulation_steps": 4}}
    train = from_data(data, ["train.global_batch_size=6"]).stages["ppo"].train
    assert (train.global_batch_size, train.gradient_accumulation_steps) == (6, None)


def test_a_plain_override_reaches_every_stage_and_a_named_one_beats_it():
    stages = from_data(SEVERAL, ["stages.ppo.train.max_steps=3", "train.max_steps=2"]).stages
    assert [stage.train.max_steps for stage in stages.values()] == [2, 2, 3]


@pytest.mark.parametrize(
    ("data", "override", "message"),
    [
        (ONE, "epochs", "is not an override"),
        (ONE, "train.max_steps=", "write train.max_steps=null"),
        (ONE, "data.train.3.weight=1", "is a list of 1"),
        (ONE, "stages.ppo.seed=1", "no list of stages"),
        (SEVERAL, "stages.dpo.seed=1", "one of: sft, reward, ppo"),
    ],
)
def test_a_malformed_override_is_refused(refusal, data, override, message):
    assert message in refusal(from_data, data, [override])


KEYS = st.tuples(
    st.sampled_from(["", "", "", "stages.sft.", "stages.ppo.", "stages."]),
    st.sampled_from([*keys.all_keys(), "name", "stages"]),
    st.sampled_from(["", "", "", "", ".0", ".0.path", ".x", ".zero_optimization.1"]),
).map("".join)
VALUES = st.text(max_size=8) | st.sampled_from(
    [
        "1",
        "0.5",
        "-1",
        "1e999",
        "true",
        "null",
        "[]",
        "{}",
        "[1, a]",
        "[[]]",
        "{a: {b: 1}}",
        "{path: x}",
        "[{}]",
        "cpu",
        "sft",
    ]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.sampled_from([ONE, SEVERAL]), st.lists(st.builds("{}={}".format, KEYS, VALUES) | st.text(), max_size=3))
@example(ONE, ["model.adapter=" + "x" * 5000, "data.train=\0*"])
def test_any_overrides_give_a_recipe_or_a_refusal(data, overrides):
    try:
        pipeline = from_data(data, overrides)
    except InputError as error:
        assert error.problems and all(problem.startswith(("command line: ", "recipe: ")) for problem in error.problems)
    else:
        pipeline.missing_inputs()
        assert from_data(pipeline.dump()).stages == pipeline.stages
