"""On one process and one even batch, TRL's trainers are a second opinion on each loss and its gradient."""

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer

from tests import tiny
from tuner.jobs.pipeline import train

ROWS = tiny.pairs(4)
LABELLED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": bool(i % 2)} for i, row in enumerate(ROWS)]


@pytest.fixture(scope="module")
def models(kit, tmp_path_factory):
    """The policy differs from the reference, or every preference loss would be at its starting value."""
    root = tmp_path_factory.mktemp("models")
    tiny.stock(kit.model, kit.sft).merge_and_unload().save_pretrained(root / "policy")
    AutoTokenizer.from_pretrained(kit.model).save_pretrained(root / "policy")
    return {
        "policy": str(root / "policy"),
        "reference": kit.model,
        "scorer": tiny.write_model(root / "scorer", num_labels=1),
    }


def ours(stage, model, rows, folder, changes):
    changes = {"lora": None, "model.chat_template": "none", "data.shuffle": False, "train.max_steps": 1} | changes
    train(tiny.pipeline(stage, folder / "run", model, tiny.write_rows(folder / "rows.jsonl", rows), changes))
    row = tiny.steps(folder / "run")[0]
    return row["loss"], row["grad_norm"]


def theirs(trainer, config, model, rows, folder, reference=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.bos_token  # TRL's reward model would mistake a closing EOS for padding
    arguments = config(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=4,
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        **options,
    )
    loaded = tiny.stock(model, scorer=trainer is trl.RewardTrainer)
    extra = {"ref_model": tiny.stock(reference)} if reference else {}
    run = trainer(loaded, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **extra)
    run.train()
    return pytest.approx((run.state.log_history[0]["loss"], run.state.log_history[0]["grad_norm"]), rel=1e-4, abs=1e-4)


def test_sft(models, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    expected = theirs(trl.SFTTrainer, trl.SFTConfig, models["policy"], rows, tmp_path)
    assert ours("sft", models["policy"], rows, tmp_path, {}) == expected


def test_reward_with_margins(models, tmp_path):
    rows = [row | {"margin": index / 4} for index, row in enumerate(ROWS)]
    expected = theirs(trl.RewardTrainer, trl.RewardConfig, models["scorer"], rows, tmp_path)
    assert ours("reward", models["scorer"], rows, tmp_path, {}) == expected


@pytest.mark.parametrize(
    ("dpo", "options"),
    [
        ({}, {}),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
        ({"loss": "hinge", "beta": 0.5}, {"loss_type": ["hinge"], "beta": 0.5}),
        ({"loss": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        ({"sft_coef": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
)
def test_dpo(models, tmp_path, dpo, options):
    expected = theirs(trl.DPOTrainer, trl.DPOConfig, models["policy"], ROWS, tmp_path, models["reference"], **options)
    assert (
        ours("dpo", models["policy"], ROWS, tmp_path, {"dpo": dpo, "reference.model": models["reference"]}) == expected
    )


def test_simpo(models, tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    options = {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": 0.3, "beta": 2.0, "label_smoothing": 0.1}
    expected = theirs(CPOTrainer, CPOConfig, models["policy"], ROWS, tmp_path, **options)
    dpo = {"loss": "simpo", "simpo_gamma": 0.3, "beta": 2.0, "label_smoothing": 0.1}
    assert ours("dpo", models["policy"], ROWS, tmp_path, {"dpo": dpo}) == expected


def test_orpo(models, tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    expected = theirs(ORPOTrainer, ORPOConfig, models["policy"], ROWS, tmp_path)
    assert ours("dpo", models["policy"], ROWS, tmp_path, {"dpo.loss": "orpo"}) == expected


@pytest.mark.parametrize("order", [("policy", "reference"), ("reference", "policy")])  # one has a KL above 0
def test_kto(models, tmp_path, order):
    policy, reference = (models[name] for name in order)
    kto = {"desirable_weight": 1.3, "undesirable_weight": 0.7, "beta": 0.2}
    expected = theirs(trl.KTOTrainer, trl.KTOConfig, policy, LABELLED, tmp_path, reference, **kto)
    in_trls_order = Dataset.from_list(LABELLED).shuffle(seed=42).to_list()  # neighbours swap answers for the KL
    assert ours("kto", policy, in_trls_order, tmp_path, {"kto": kto, "reference.model": reference}) == expected
