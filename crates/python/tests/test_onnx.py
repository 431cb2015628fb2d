"""The installed wheel against the cases of ONNX's Attention operator, at ONNX's own tolerances."""

import importlib
import unittest
from typing import Any

import headspan
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend.test.case import node
from onnx.backend.test.runner import Runner

Array = NDArray[Any]


def attend(inputs: dict[str, Array], attributes: dict[str, Any]) -> Array:
    """The operator's output `Y`."""
    q, k, v = inputs["Q"], inputs["K"], inputs["V"]
    is_packed = q.ndim == 3
    if is_packed:
        heads = [attributes[name] for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    past = inputs["past_key"].shape[2] if "past_key" in inputs else 0
    if "past_key" in inputs:
        k, v = (
            np.concatenate([inputs["past_key"], k], 2),
            np.concatenate([inputs["past_value"], v], 2),
        )

    mask = inputs.get("attn_mask", np.ones(k.shape[2], bool))
    mask = np.broadcast_to(mask, (*q.shape[:3], mask.shape[-1]))
    # The first query is at the first key after the past, so the past gets queries of its own.
    q, mask = (np.pad(x, [(0, 0), (0, 0), (past, 0), (0, 0)], "edge") for x in (q, mask))
    sides = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    before, after = (None if side < 0 else side for side in sides)
    lengths = inputs.get("nonpad_kv_seqlen")
    results = []
    for sequence in range(len(q)):
        keys = slice(mask.shape[-1] if lengths is None else lengths[sequence])
        result = headspan.attention(
            q[sequence],
            k[sequence, :, keys],
            v[sequence, :, keys],
            mask[sequence, ..., keys],
            causal=attributes.get("is_causal", False),
            window=(before, after),
            scale=attributes.get("scale"),
            softcap=attributes.get("softcap") or None,
            top_left=lengths is None,
        )
        results.append(result[:, past:])
    y = np.stack(results)
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if is_packed else y


class Onnx(unittest.TestCase):
    def test_every_case_that_does_not_want_the_scores(self) -> None:
        # `collect_testcases` would build the cases of every other operator too.
        importlib.import_module("onnx.backend.test.case.node.attention")
        cases = [case for case in node._NodeTestCases if len(case.model.graph.node) == 1]
        ours = [case for case in cases if "qk_matmul_output" not in case.model.graph.node[0].output]
        print(f"{len(ours)} of {len(cases)} cases")
        self.assertGreaterEqual(len(ours), 75)
        for case in ours:
            (operator,), (arrays, expected) = case.model.graph.node, case.data_sets[0]
            inputs = dict(zip(filter(None, operator.input), arrays, strict=True))
            attributes = {
                each.name: onnx.helper.get_attribute_value(each) for each in operator.attribute
            }
            with self.subTest(case.name):
                Runner.assert_similar_outputs(
                    expected[:1], [attend(inputs, attributes)], case.rtol, case.atol
                )
