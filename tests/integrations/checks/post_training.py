"""TRL's trainers of pairs and of prompts, and T5 under Trainer, on two processes."""

import copy
from collections import Counter

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import pre_tokenizers
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, RLOOTrainer

import shardfmt
from shardfmt import Pad
from tests.integrations.checks import common
from tests.integrations.checks.common import FIRST, StopAt, dataset, gathered, llama, tokenizer
from tests.integrations.checks.filler import ONE_STEP, assert_parallel, flat

SIDES = ["chosen", "rejected"]
TRL = {"bf16": False, "gradient_checkpointing": False}
CONFIGS = {DPOTrainer: trl.DPOConfig, RewardTrainer: trl.RewardConfig}
CONFIGS |= {GRPOTrainer: trl.GRPOConfig, RLOOTrainer: trl.RLOOConfig}


def mixed_in(kind):
    return type(kind.__name__, (shardfmt.TrainerMixin, kind), {})


def as_it_is(data):
    return data


def as_trl(data):
    return data.as_trl()


def texts(count):
    """Word `n` is the token FIRST + n."""
    return [
        {"prompt": f"{n} 25 ", "chosen": "26 " * (1 + n % 3) + "22", "rejected": f"27 {n}"}
        for n in range(count)
    ]


def tokens(count, **others):
    """The same as `convert` would store them. Their completions end with the token 1."""
    records = []
    for text in texts(count):
        records.append(record := dict(others))
        for side in SIDES:
            ids = [FIRST + int(word) for word in (text["prompt"] + text[side]).split()] + [1]
            record[f"{side}_ids"] = ids
            record[f"__{side}_loss_mask__"] = [place > 1 for place in range(len(ids))]
    return records


def pairs(folder, count, **options):
    return dataset(folder, tokens(count), **{"layout": Pad(column=SIDES)} | options)


def words():
    made = tokenizer()
    made.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.chat_template = "{% for turn in messages %}{{ turn.content }} [EOS] {% endfor %}"
    return made


def trainer_of(kind, folder, data, own=None, **options):
    """A trainer of TRL: with the mixin, unless `data` is a `datasets.Dataset`."""
    own = {"processing_class": words()} | (own or {})
    if kind is RewardTrainer:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**common.SIZES, num_labels=1, initializer_range=0.5)
        model = transformers.LlamaForSequenceClassification(config)
    else:
        model = llama()
    if kind is DPOTrainer:
        own["ref_model"] = llama()
        torch.nn.init.normal_(own["ref_model"].lm_head.weight)
    padding = {"pad_to_multiple_of": None} if kind in (DPOTrainer, RewardTrainer) else {}
    args = common.arguments(folder, CONFIGS[kind], **TRL | padding | options)
    kind = kind if isinstance(data, datasets.Dataset) else mixed_in(kind)
    return kind(model, args=args, train_dataset=data, **own)


def check_pairs_train_and_evaluate_as_in_trls_own_pipeline(folder):
    for kind in (DPOTrainer, RewardTrainer):
        # One step sees all eight pairs, so their order among the ranks does not matter.
        options = {"per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd"}
        ours, results = pairs(folder, 8), []
        for data in (datasets.Dataset.from_list(texts(8)), ours, ours.as_trl()):
            trainer = trainer_of(kind, folder, data, **options)
            losses = [
                sum(gathered(trainer.train().training_loss)),
                trainer.evaluate(data)["eval_loss"],
            ]
            results.append([*losses, *flat(trainer.model.parameters()).tolist()])
        for found in results[1:]:
            assert found == pytest.approx(results[0], abs=1e-5), (kind, [r[:3] for r in results])


def check_pairs_come_once_in_each_epoch_and_resume(folder):
    for way, given in {"mixin": as_it_is, "view": as_trl}.items():
        seen = []
        for stop in (2, None):
            trainer = trainer_of(DPOTrainer, folder / way, given(pairs(folder, 21)))
            trainer.add_callback(StopAt(stop))
            batches = common.watch(trainer.model)
            trainer.train(resume_from_checkpoint=stop is None)
            dist.barrier()
            seen += [each[: len(each) // 2, :1] for each in batches]
        common.assert_two_shuffled_epochs(seen)


def check_a_filler_pair_moves_no_gradient(folder):
    for kind in (DPOTrainer, RewardTrainer):
        # With one pair, a rank has nothing but filler. With three, filler is beside a real pair.
        for count, as_given in [(1, as_it_is), (3, as_it_is), (3, as_trl)]:
            data = as_given(pairs(folder / str(count), count))
            trainer = trainer_of(kind, folder, data, **ONE_STEP)
            before = flat(trainer.model.parameters())
            trainer.train()
            reference = trainer_of(kind, folder, datasets.Dataset.from_list(texts(count)))
            batch = reference.data_collator(list(reference.train_dataset))
            reference.compute_loss(reference.model, batch).backward()
            assert_parallel(before - flat(trainer.model.parameters()), reference.model)


def check_a_reward_model_gets_margins_and_predicts_each_side_once(folder):
    samples = tokens(5, margin=3.0)
    options = {"layout": Pad(column=SIDES), "shuffle": False}
    with pytest.warns(UserWarning, match="has a 'margin'"):
        trainer = trainer_of(RewardTrainer, folder, data := dataset(folder, samples, **options))
        without = trainer.predict(data)
    found = trainer.predict(dataset(folder, samples, columns=["margin"], **options))
    rewards = torch.tensor(
        [trainer.model(torch.tensor([s[f"{side}_ids"]])).logits for s in samples for side in SIDES]
    )
    assert sorted(found.predictions.ravel()) == pytest.approx(sorted(rewards.tolist()), abs=1e-5)
    rows = dataset(folder, samples, columns=["margin"], **options).as_trl()
    of_view = trainer_of(RewardTrainer, folder, rows).predict(rows)
    for margin, result in [(0, without), (3, found), (3, of_view)]:
        losses = -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2] - margin)
        assert result.metrics["test_loss"] == pytest.approx(losses.mean().item(), rel=1e-4)


def prompted(kind, folder, count, as_given=as_it_is, tail="pad", **options):
    """A trainer, and a list that gains the numbers of all ranks' prompts at each generation."""
    samples = [{"prompt": [{"role": "user", "content": str(n)}], "number": n} for n in range(count)]
    data, seen = as_given(dataset(folder / str(count), samples, layout=None, tail=tail)), []

    def reward(prompts, completion_ids, number, **_):
        assert prompts == [samples[n]["prompt"] for n in number]
        seen.append([n for own in gathered(number) for n in own])
        return [float(sum(ids)) for ids in completion_ids]

    own = {"reward_funcs": reward, "eval_dataset": data}
    options |= {"max_completion_length": 2, "beta": 0.0}
    return trainer_of(kind, folder, data, own, **options), seen


def groups_in(seen, copies):
    """The prompts, each of which must stand in one run of copies."""
    prompts = [n for batch in seen for n in batch[::copies]]
    assert [n for batch in seen for n in batch] == [n for n in prompts for _ in range(copies)]
    return prompts


def check_grpo_gets_each_prompt_once_in_a_whole_group(folder):
    settings = [
        (GRPOTrainer, 2, {}, 6),  # Each rank has groups of its own.
        (GRPOTrainer, 4, {"gradient_accumulation_steps": 3}, 4),  # Groups span the ranks.
        (RLOOTrainer, 2, {"steps_per_generation": 3, "num_iterations": 2}, 12),
    ]
    for kind, copies, options, steps in settings:
        for as_given in (as_it_is, as_trl):
            trainer, seen = prompted(kind, folder, 6, as_given, num_generations=copies, **options)
            assert trainer.train().global_step == steps
            prompts = groups_in(seen, copies)
            assert sorted(prompts[:6]) == sorted(prompts[6:]) == list(range(6))
            assert prompts[:6] != prompts[6:]


def check_grpo_resumes_at_the_first_prompts_that_are_not_used_up(folder):
    options = {"num_generations": 2, "num_iterations": 2, "num_train_epochs": 1}
    for stop, repeated, as_given in [(2, 0, as_it_is), (3, 2, as_it_is), (4, 0, as_trl)]:
        trainer, before = prompted(GRPOTrainer, folder / str(stop), 8, as_given, **options)
        trainer.add_callback(StopAt(stop))
        trainer.train()
        dist.barrier()
        trainer, after = prompted(GRPOTrainer, folder / str(stop), 8, as_given, **options)
        assert trainer.train(resume_from_checkpoint=True).global_step == 8 + stop % 2
        before, after = groups_in(before, 2), groups_in(after, 2)
        assert sorted(before + after[repeated:]) == list(range(8))
        assert after[:repeated] == before[len(before) - repeated :]


def check_grpo_fills_or_drops_its_last_batch_and_evaluates_all_prompts(folder):
    options = {"num_generations": 2, "num_train_epochs": 1}
    for tail, times in [("pad", [1, 1, 1, 1, 2]), ("drop", [1, 1, 1, 1])]:
        trainer, seen = prompted(GRPOTrainer, folder, 5, tail=tail, **options)
        with common.caught() as messages:
            trainer.train()
        assert sorted(Counter(groups_in(seen, 2)).values()) == times
        assert any(gathered(any("filled up" in text for text in messages))) == (tail == "pad")
    trainer, seen = prompted(GRPOTrainer, folder, 4, gradient_accumulation_steps=4, **options)
    trainer.train()
    assert Counter(groups_in(seen, 2)) == dict.fromkeys(range(4), 2)
    for as_given in (as_it_is, as_trl):
        trainer, seen = prompted(GRPOTrainer, folder, 5, as_given, num_generations=4)
        assert "eval_loss" in trainer.evaluate()
        assert sorted(groups_in(seen, 4)) == list(range(5))


def check_t5_trains_as_with_transformers_own_collator_and_generates(folder):
    # However the ranks split these, each has equally many labels, so their means weigh the same.
    samples = [
        {"source_ids": [FIRST + n] * (1 + n % 4), "target_ids": [5] * length + [1]}
        for n, length in enumerate([1, 2, 2, 1] * 2)
    ]
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=common.VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    rows = [{"input_ids": s["source_ids"][:3], "labels": s["target_ids"]} for s in samples]
    layout = Pad(column="source", target="target", max_length={"source": 3}, overlong="truncate")
    data = dataset(folder, samples, layout=layout, shuffle=False)
    generating = {"predict_with_generate": True, "generation_max_length": 4}
    options = {"per_device_train_batch_size": 4, **ONE_STEP, **generating}
    args = common.arguments(folder, transformers.Seq2SeqTrainingArguments, **options)
    plain = transformers.Seq2SeqTrainer
    uneven = dataset(folder / "uneven", samples[:7], layout=layout, shuffle=False)
    for kind, as_given in [(mixed_in(plain), as_it_is), (plain, lambda d: d.as_map())]:
        torch.manual_seed(0)
        model = transformers.T5ForConditionalGeneration(config)
        reference, trainer = copy.deepcopy(model), kind(model, args, train_dataset=as_given(data))
        reference(**transformers.DataCollatorForSeq2Seq(tokenizer())(rows)).loss.backward()
        trainer.train()
        assert_parallel(flat(reference.parameters()) - flat(model.parameters()), reference)
        found = trainer.predict(as_given(uneven))
        labels = [[token for token in row if token > 0] for row in found.label_ids.tolist()]
        assert len(found.predictions) == 7 and labels == [row["labels"] for row in rows[:7]]
