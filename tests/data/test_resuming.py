from tests import tiny
from tests.data.formats import TRL_TEMPLATES, answer, user
from tuner.distributed.nodes import Topology
from tuner.jobs.job import make_job


def test_a_run_from_before_data_turns_stays_joined_over_every_resume(tmp_path):
    rows = [{"messages": [user(f"{number}?"), answer("a"), user("Sure?"), answer("b")]} for number in range(4)]
    model, data = tiny.write_model(tmp_path / "model"), tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def job(turns, earlier=None):
        changes = {"model.chat_template": str(TRL_TEMPLATES / "qwen3.jinja"), "data.turns": turns}
        recipe = tiny.recipe_of(tiny.pipeline("sft", tmp_path / "run", model, data, changes))
        return make_job("test", recipe, Topology(1), earlier)

    earlier = job("joined").identity
    del earlier["recipe"]["data"]["turns"], earlier["formats_as_released"]
    resumed = job("auto", earlier)
    assert len(resumed.data.train) == len(job("auto", resumed.identity).data.train) == 4
    assert len(job("auto", job("auto").identity).data.train) == 8
