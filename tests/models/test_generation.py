import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lazyml as lm
from tests.support.devices import slow_if_compiled, variant
from tests.support.transformers_models import VOCABULARY, build, greedy, outputs

both = pytest.mark.parametrize("kind", ["gpt2", "llama"])


@both
def test_a_cache_gives_the_logits_of_the_whole_sequence(saved, rng, kind):
    reference, folder = saved(kind)
    model, ids = lm.models.from_pretrained(folder), rng.integers(VOCABULARY, size=(2, 12))
    cache = model.make_cache(12, batch_size=2)
    pieces = [model(piece, cache).numpy() for piece in np.split(ids, [5, 6, 7], axis=1)]
    assert_allclose(np.concatenate(pieces, 1), outputs(reference, ids), atol=1e-4)
    with pytest.raises(IndexError):
        model(ids[:, :1], cache).numpy()


@both
def test_each_sequence_of_a_cache_has_its_own_position(saved, rng, kind):
    reference, folder = saved(kind)
    model, ids = lm.models.from_pretrained(folder), rng.integers(VOCABULARY, size=(3, 12))
    cache, starts, expected = model.make_cache(12, 3), [9, 0, 4], outputs(reference, ids)
    model(ids, cache)
    cache.position[...] = starts
    found = model([row[at : at + 3] for row, at in zip(ids, starts, strict=True)], cache).numpy()
    for row, at in enumerate(starts):
        assert_allclose(found[row], expected[row, at : at + 3], atol=1e-4)
    assert cache.position.tolist() == [12, 3, 7]


@both
def test_a_cache_with_one_position_for_all_rows_as_0_1_0_saved_it_goes_on(saved, rng, kind):
    reference, folder = saved(kind)
    model, ids = lm.models.from_pretrained(folder), rng.integers(VOCABULARY, size=(2, 6))
    cache = model.make_cache(12, 2)
    model(ids[:, :4], cache)
    cache.position = lm.asarray(4, lm.int32)
    assert_allclose(model(ids[:, 4:], cache).numpy(), outputs(reference, ids)[:, 4:], atol=1e-4)


def test_a_batch_writes_its_cache_in_place_with_as_many_kernels_as_any_other(saved):
    device = variant("vulkan", compute_units=64)  # what is folded depends on the device's size
    model, counts = lm.models.from_pretrained(saved("gpt2")[1], device=device), []
    lm.realize(*model.parameters())
    for batch in (1, 2, 7):
        cache = model.make_cache(64, batch)
        buffers = [layer.node.value for layer in cache.layers]
        before = lm.stats().kernels_run
        with lm.no_grad():
            lm.realize(model(np.ones((batch, 1), int), cache), cache.position, *cache.layers)
        counts.append(lm.stats().kernels_run - before)
        assert [layer.node.value for layer in cache.layers] == buffers
    assert counts[0] <= counts[1] == counts[2]


@both
@slow_if_compiled
def test_each_prompt_of_a_list_gets_what_it_would_alone(device, saved, rng, kind):
    reference, folder = saved(kind)
    prompts = [rng.integers(VOCABULARY, size=length).tolist() for length in (3, 1, 30)]
    model, alone = (
        lm.models.from_pretrained(folder),
        [greedy(reference, [x], 6)[0] for x in prompts],
    )
    assert [row.tolist() for row in model.generate(prompts, 6)] == alone
    end = alone[0][5]
    counts = [[*row[-6:-1], end].index(end) + 1 for row in alone]
    found = model.generate(
        [prompts[0], np.array(prompts[1]), lm.asarray(prompts[2])], 6, eos_token_id=end
    )
    cut = [row[: len(row) - 6 + count] for row, count in zip(alone, counts, strict=True)]
    assert [row.tolist() for row in found] == cut != alone
    stream = model.stream(prompts, 6, eos_token_id=end)
    columns = np.transpose(list(stream)).tolist()
    assert stream.counts == counts
    assert columns == [(row[len(x) :] + [end] * 6)[:6] for row, x in zip(cut, prompts, strict=True)]


def test_a_prompt_near_the_last_position_is_not_hurt_by_short_ones(tmp_path, rng):
    reference = build("gpt2", n_positions=600)
    reference.save_pretrained(tmp_path)
    prompts = [rng.integers(VOCABULARY, size=length).tolist() for length in (2, 597, 513)]
    found = lm.models.from_pretrained(tmp_path).generate(prompts, 3)
    assert [row.tolist() for row in found] == [greedy(reference, [x], 3)[0] for x in prompts]


def test_prompts_of_equal_length_give_a_list_on_request(saved):
    reference, folder = saved("llama")
    model, ids = lm.models.from_pretrained(folder), [[1, 2], [7, 9]]
    first, second = greedy(reference, ids, 4)
    found = model.generate(ids, 4, eos_token_id=first[3], as_list=True)
    assert [row.tolist() for row in found] == [first[:4], second]
    assert [row.tolist() for row in model.generate([[1], [7, 9]], 0)] == [[1], [7, 9]]


@slow_if_compiled
def test_a_repetition_penalty_is_that_of_transformers(device, saved, rng):
    (reference, folder), penalty = saved("gpt2"), 1.8
    prompts = [rng.integers(VOCABULARY, size=length).tolist() for length in (30, 2)]
    found = lm.models.from_pretrained(folder).generate(prompts, 25, repetition_penalty=penalty)
    for prompt, row in zip(prompts, found, strict=True):
        options = {"max_new_tokens": 25, "do_sample": False, "repetition_penalty": penalty}
        assert [row.tolist()] == reference.generate(torch.tensor([prompt]), **options).tolist()
    assert [found[0].tolist()] != greedy(reference, prompts[:1], 25)


def test_a_subclass_changes_the_logits_of_every_token(saved):
    model = lm.models.from_pretrained(saved("gpt2")[1])

    class Contrary(lm.models.GPT2):
        def logits(self, hidden):
            return -super().logits(hidden)

    model.__class__ = Contrary
    ids = model.generate([1, 2], 4).tolist()
    assert outputs(saved("gpt2")[0], [ids]).argmin(-1)[0, 1:-1].tolist() == ids[2:]


@both
def test_greedy_tokens_match_and_each_costs_one_submission_and_no_compile(device, saved, kind):
    reference, folder = saved(kind)
    stream = lm.models.from_pretrained(folder).stream([3, 1, 4, 1, 5], 202)
    tokens = [int(next(stream)), int(next(stream))]  # the third has been started too
    before = lm.stats()
    tokens += map(int, stream)
    after = lm.stats()
    assert tokens == greedy(reference, [[3, 1, 4, 1, 5]], 202)[0][5:]
    assert after.kernels_compiled == before.kernels_compiled
    assert after.submits - before.submits == 199


def test_prompts_of_many_lengths_share_their_kernels(vulkan, saved, rng):
    reference, folder = saved("gpt2")
    model, compiling = lm.models.from_pretrained(folder), 0
    for length in range(1, 128, 9):
        ids, before = rng.integers(VOCABULARY, size=(1, length)), lm.stats().kernels_compiled
        assert model.generate(ids, 1).tolist() == greedy(reference, ids, 1)
        compiling += lm.stats().kernels_compiled > before
    assert compiling <= 4


@pytest.mark.parametrize("length", [512, 513, 597])
def test_a_long_prompt_is_read_in_runs_up_to_the_last_position(tmp_path, rng, length):
    reference = build("gpt2", n_positions=600)
    reference.save_pretrained(tmp_path)
    ids = rng.integers(VOCABULARY, size=(2, length))
    assert lm.models.from_pretrained(tmp_path).generate(ids, 3).tolist() == greedy(
        reference, ids, 3
    )


def test_rows_repeat_their_end_token_until_all_have_ended(saved):
    reference, folder = saved("llama")
    model, ids = lm.models.from_pretrained(folder), [[1, 2], [7, 9]]
    first, second = greedy(reference, ids, 6)
    ends = [first[3], second[5]]
    assert not {first[2], *second[2:5]} & set(ends)
    expected = [first[:4] + [ends[0]] * 2, second[:6]]
    assert model.generate(ids, 50, eos_token_id=ends).tolist() == expected
    model.eos_token_id = ends
    assert model.generate(ids, 50).tolist() == expected
    assert model.generate(ids, 6, eos_token_id=()).tolist() == [first, second]
    assert model.generate(ids[0], 0).tolist() == ids[0]


def test_sampling_follows_the_seed_and_draws_afresh_at_each_step(device, saved):
    model = lm.models.from_pretrained(saved("gpt2")[1])

    def run(seed):
        lm.random.seed(seed)
        return model.generate([1, 2], 30, temperature=1000.0, top_k=90, top_p=0.99).tolist()

    first = run(0)
    assert first == run(0) != run(1) and len(set(first)) > 15
    lm.random.seed(0)
    assert list(model.stream([1, 2], 30, temperature=1000.0, top_k=90, top_p=0.99)) == first[2:]


@pytest.mark.parametrize(
    ("ids", "options", "error", "cause"),
    [
        ([], {}, ValueError, "at least one token"),
        ([0.5], {}, TypeError, "integers"),
        ([VOCABULARY], {}, IndexError, "not in a vocabulary"),
        ([1], {"max_new_tokens": 300}, ValueError, "300 positions"),
        ([1], {"max_new_tokens": -1}, ValueError, "negative"),
        ([1], {"top_k": 5}, ValueError, "temperature above 0"),
        ([1], {"min_p": 0.1}, ValueError, "temperature above 0"),
        ([1], {"repetition_penalty": 0}, ValueError, "above 0"),
        ([1], {"stop": ["a"]}, ValueError, "tokenizer="),
        ([1], {"stop": [""]}, ValueError, "empty"),
        ([1], {"stop": [3]}, TypeError, "eos_token_id"),
        (["Hello", "there"], {}, TypeError, "tokenizer.encode"),
        ([[1], []], {}, ValueError, "prompt 1 has"),
        ([[1], 2], {}, ValueError, "prompt 1 has"),
        ([[1], [1, VOCABULARY]], {}, IndexError, "not in a vocabulary"),
        ([[1], [1] * 290], {}, ValueError, "290 tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(saved, ids, options, error, cause):
    with pytest.raises(error, match=cause):
        lm.models.from_pretrained(saved("gpt2")[1]).stream(ids, **options)
