import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyml as lm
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
def test_greedy_tokens_match_and_each_costs_one_submission_and_no_compile(device, saved, kind):
    reference, folder = saved(kind)
    stream = lm.models.from_pretrained(folder).stream([3, 1, 4, 1, 5], 202)
    tokens = [int(next(stream)), int(next(stream))]
    before = lm.stats()
    tokens += map(int, stream)
    after = lm.stats()
    assert tokens == greedy(reference, [[3, 1, 4, 1, 5]], 202)[0][5:]
    assert after.kernels_compiled == before.kernels_compiled
    assert after.submits - before.submits == 200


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


@pytest.mark.parametrize(
    ("ids", "options", "error", "cause"),
    [
        ([], {}, ValueError, "at least one token"),
        ([0.5], {}, TypeError, "integers"),
        ([VOCABULARY], {}, IndexError, "not in a vocabulary"),
        ([1], {"max_new_tokens": 300}, ValueError, "300 positions"),
        ([1], {"max_new_tokens": -1}, ValueError, "negative"),
        ([1], {"top_k": 5}, ValueError, "temperature above 0"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(saved, ids, options, error, cause):
    with pytest.raises(error, match=cause):
        lm.models.from_pretrained(saved("gpt2")[1]).stream(ids, **options)
