"""The installed wheel against attention written out in NumPy."""

import os
import signal
import sys
import threading
import tracemalloc
import unittest
import warnings
from importlib import metadata, resources
from typing import Any

import headspan
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def random(*shape: int, dtype: type = np.float32) -> Array:
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def operands(queries: int = 20, dtype: type = np.float32) -> tuple[Array, Array, Array]:
    """Two sequences, with four query heads on two KV heads and 150 keys."""
    q, k, v = random(2, 4, queries, 16), random(2, 2, 150, 16), random(2, 2, 150, 8)
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def reference(
    q: Array, k: Array, v: Array, bias: Array | float = 0.0, softcap: float | None = None
) -> Array:
    group = q.shape[-3] // k.shape[-3]
    k, v = (np.repeat(x.astype(np.float64), group, axis=-3) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    scores = (scores if softcap is None else softcap * np.tanh(scores / softcap)) + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e300))
    result: Array = weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)
    return result


def hiding(visible: Array) -> Array:
    return np.where(visible, 0.0, -np.inf)


def assert_close(actual: Array, expected: Array, tolerance: float = 1e-5) -> None:
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


class Results(unittest.TestCase):
    def test_each_type_gives_its_own_and_mixed_ones_widen(self) -> None:
        for dtype, tolerance in [(np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 1e-3)]:
            q, k, v = operands(dtype=dtype)
            self.assertEqual(headspan.attention(q, k, v).dtype, dtype)
            assert_close(headspan.attention(q, k, v), reference(q, k, v), tolerance)
        mixed = headspan.attention(q, k.astype(">f4"), v)
        self.assertEqual(mixed.dtype, np.float32)
        assert_close(mixed, reference(q, k, v))

    def test_each_option_equals_its_bias(self) -> None:
        for queries in [1, 20, 170]:
            q, k, v = operands(queries)
            key, query = np.arange(150), np.arange(queries)[:, None]
            ahead, slopes = key - (query + 150 - queries), np.array([0.2, 0.1, 0.05, 0.01])
            bias, lengths = random(4, queries, 150), np.array([150, 70])
            padding = key < lengths[:, None, None, None]
            cases: list[tuple[dict[str, Any], Array]] = [
                ({"causal": True}, hiding(ahead <= 0)),
                ({"causal": True, "top_left": True}, hiding(key <= query)),
                ({"window": 9}, hiding((ahead <= 0) & (ahead > -9))),
                ({"window": (9, 4)}, hiding((ahead <= 4) & (ahead >= -9))),
                ({"window": (9, None)}, hiding(ahead >= -9)),
                ({"window": (9, 4), "causal": True}, hiding((ahead <= 0) & (ahead >= -9))),
                ({"key_lengths": lengths, "causal": True}, hiding(padding & (ahead <= 0))),
                ({"alibi_slopes": slopes}, -slopes[:, None, None] * abs(ahead)),
                ({"mask": padding}, hiding(padding)),
                ({"mask": np.where(padding, 0, np.finfo(np.float32).min)}, hiding(padding)),
                ({"mask": (padding * np.uint8(2)).view(bool)}, hiding(padding)),
                ({"mask": bias}, bias),
                ({"mask": bias.astype(np.float16)}, bias.astype(np.float16)),
                ({"mask": bias, "softcap": 1.5}, bias),
            ]
            for options, expected in cases:
                with self.subTest(queries=queries, options=list(options)):
                    result = headspan.attention(q, k, v, **options)
                    assert_close(result, reference(q, k, v, expected, options.get("softcap")))

    def test_the_scale_replaces_the_default(self) -> None:
        q, k, v = operands()
        assert_close(headspan.attention(q, k, v, scale=0.5), reference(2 * q, k, v))

    def test_any_number_of_batch_axes_broadcasts(self) -> None:
        q, k, v = random(3, 2, 4, 5, 8), random(2, 2, 7, 8), random(3, 1, 2, 7, 6)
        lengths, bias = np.arange(1, 7).reshape(3, 2), random(3, 1, 1, 5, 7)
        padded = bias + hiding(np.arange(7) < lengths[..., None, None, None])
        result = headspan.attention(q, k, v, bias, key_lengths=lengths)
        assert_close(result, reference(q, k, v, padded))
        one = headspan.attention(q[0, 0, 0], k[0, 0], v[0, 0, 0])
        assert_close(one, reference(q, k, v)[0, 0, 0])

    def test_empty_axes_give_empty_results_or_zeros(self) -> None:
        q, k, v = operands()
        self.assertEqual(headspan.attention(q[:0], k[:0], v[:0]).shape, (0, 4, 20, 8))
        self.assertEqual(headspan.attention(q[:, :, :0], k, v).shape, (2, 4, 0, 8))
        assert_close(headspan.attention(q, k[:, :, :0], v[:, :, :0]), np.zeros((2, 4, 20, 8)), 0)

    def test_no_layout_and_no_thread_count_changes_a_bit(self) -> None:
        x = random(2, 200, 4, 32).swapaxes(1, 2)
        unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
        for view in [x, x[:, ::-1, ::-2], x[..., ::2], unaligned]:
            expected = headspan.attention(view.copy(), view.copy(), view.copy(), threads=1)
            assert_close(headspan.attention(view, view, view, threads=3), expected, 0)

    def test_out_may_have_strides_be_wider_or_be_an_input(self) -> None:
        x = random(2, 4, 20, 16)
        expected, out = headspan.attention(x, x, x), np.full((2, 20, 4, 16), np.nan, np.float32)
        headspan.attention(x, x, x, out=out.swapaxes(1, 2))
        assert_close(out.swapaxes(1, 2), expected, 0)
        half = x.astype(np.float16)
        wide = headspan.attention(half, half, half, out=np.empty_like(x))
        assert_close(wide, reference(half, half, half))
        self.assertIs(headspan.attention(x, x, x, out=x), x)
        assert_close(x, expected, 0)

    def test_out_may_not_overlap_itself(self) -> None:
        x = random(20, 16)
        for strides in [(0, 4), (64, 0), (32, 4)]:
            out = np.lib.stride_tricks.as_strided(np.empty_like(x), x.shape, strides)
            with self.subTest(strides), self.assertRaisesRegex(ValueError, "may overlap"):
                headspan.attention(x, x, x, out=out)


class Behaviour(unittest.TestCase):
    def test_strided_inputs_and_masks_are_not_copied(self) -> None:
        x = random(1, 512, 4, 64).swapaxes(1, 2)
        mask, out = np.broadcast_to(random(512, 1), (4, 512, 512)), np.empty_like(x)
        tracemalloc.start()
        headspan.attention(x, x, x, mask, out=out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        self.assertLess(peak, x.nbytes / 10)

    def test_other_threads_run_during_a_call(self) -> None:
        x, go, ran = random(4, 1024, 64), threading.Event(), threading.Event()

        def run() -> None:
            go.wait()
            ran.set()

        other = threading.Thread(target=run)
        # The other thread now gets the lock only when this one gives it up.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        other.start()
        go.set()
        for _ in range(100):
            if not ran.is_set():
                headspan.attention(x, x, x, threads=1)
        self.assertTrue(ran.is_set())
        other.join()

    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_a_forked_child_starts_threads_of_its_own(self) -> None:
        x = random(4, 256, 64)
        expected = headspan.attention(x, x, x, threads=2)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            signal.alarm(60)
            os._exit(0 if (headspan.attention(x, x, x, threads=2) == expected).all() else 1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_an_error_names_the_argument(self) -> None:
        q, k, v = operands()
        cases: list[tuple[dict[str, Any], type[Exception], str]] = [
            ({"q": q.astype(np.uint16)}, TypeError, "q must be .* but is uint16"),
            ({"k": k[0, 0, 0]}, ValueError, r"k has shape \(16,\)"),
            ({"k": k[..., :8]}, ValueError, "the width of k is 8, but 16"),
            ({"v": v[:, :, :9]}, ValueError, "tokens of v is 9, but 150"),
            ({"v": random(3, 2, 150, 8)}, ValueError, "batch axes .* do not broadcast"),
            ({"q": q[:, :3]}, ValueError, "3 query heads"),
            ({"mask": np.ones((20, 150), int)}, TypeError, "mask must be boolean"),
            ({"mask": np.ones((256, 256), bool)}, ValueError, r"mask's shape \[1, 1, 256, 256\]"),
            ({"window": 0}, ValueError, "window must lie between 1"),
            ({"window": (1, -1)}, ValueError, "a side of window"),
            ({"window": 2.5}, TypeError, "window must be an integer"),
            ({"scale": float("nan")}, ValueError, "the scale must be finite"),
            ({"softcap": 0}, ValueError, "the soft cap must lie"),
            ({"softcap": "1"}, TypeError, "softcap must be a number"),
            ({"key_lengths": [1, 151]}, ValueError, "a key length is 151"),
            ({"key_lengths": [1, 2, 3]}, ValueError, r"key_lengths has shape \(3,\)"),
            ({"alibi_slopes": [1.0]}, ValueError, "ALiBi slopes is 1, but 4"),
            ({"out": q}, ValueError, "out has shape"),
            ({"out": np.empty((2, 4, 20, 8))}, TypeError, "out must be .* but is float64"),
            ({"threads": 0}, ValueError, "threads must lie between 1 and 1024"),
        ]
        for wrong, kind, words in cases:
            arguments: dict[str, Any] = {"q": q, "k": k, "v": v} | wrong
            with self.subTest(words), self.assertRaisesRegex(kind, words):
                headspan.attention(**arguments)

    def test_the_wheel_is_typed_and_needs_only_numpy(self) -> None:
        self.assertEqual(metadata.requires("headspan"), ["numpy>=1.26"])
        self.assertEqual(metadata.version("headspan"), headspan.__version__)
        for name in ["py.typed", "_native.pyi"]:
            self.assertTrue(resources.files("headspan").joinpath(name).is_file())
