"""A bad argument gets an error that names the function and the values received."""

from functools import partial

import pytest
import torch

import tightbit as tb
from tightbit.compat import aiter, sglang, trtllm, vllm

E4M3 = torch.float8_e4m3fn
X = torch.ones(4, 32)
Q = tb.quantize(X, "int8")
W = tb.quantize(torch.ones(6, 32), "int8")
A, B = Q.data, W.data.T
ONE = torch.ones(1)
SUMS = torch.ones(6, dtype=torch.int32)
HALF = torch.float16
INT4, NVFP4 = tb.quantize(X, "int4"), tb.quantize(X, "nvfp4")
BYTES, ORDER = INT4.data, torch.zeros(32, dtype=torch.int32)
ORDERED = tb.QuantizedTensor("int4", (4, 32), BYTES, INT4.scale, column_order=ORDER)
SF = trtllm.fp4_quantize(X, ONE, 16)[1]
GEMM = (BYTES, BYTES, SF, SF, ONE)
RUNNER = trtllm.FP4GemmRunner(HALF, "cpu")
TO_FLOAT = trtllm.e2m1_and_ufp8sf_scale_to_float_v2

# A call, and what its message must hold beside the function's name.
CASES = [
    (partial(tb.cast, X, torch.int8), "int8"),
    (partial(tb.cast, X.double(), E4M3), "float64"),
    (partial(tb.cast, [1.0], E4M3), "list"),
    (partial(tb.cast, X, [E4M3]), "[torch"),
    (partial(tb.quantize, X.to_sparse(), "int8"), "sparse"),
    (partial(tb.quantize, X, "int8", scale=1e60), "1e+60"),
    (partial(tb.quantize, X, "int8", scale=1.0, zero_point=2**31), "2147483648"),
    (partial(tb.quantize, X, "int8", scale=1.0, zero_point=0.5), "0.5"),
    (partial(tb.quantize, X, "fp7"), "'fp7'"),
    (partial(tb.quantize, X.int(), "int8"), "int32"),
    (partial(tb.quantize, X[0, 0], "int8"), "[]"),
    (partial(tb.quantize, X, "int8", block=(0, 8)), "(0, 8)"),
    (partial(tb.quantize, X, "int8", block="column"), "'column'"),
    (partial(tb.quantize, X, "int8", scale=torch.ones(3, 1)), "[3, 1]"),
    (partial(tb.quantize, X, "int8", scale=ONE.half()), "float16"),
    (partial(tb.quantize, X, "int8", scale=ONE.to("meta")), "meta"),
    (partial(tb.quantize, X, "int8", scale=ONE, zero_point=ONE), "float32"),
    (partial(tb.quantize, X, "int8", scale=ONE, symmetric=False), "zero_point"),
    (partial(tb.quantize, X, "int8", scale=ONE, scale_rule="ceil"), "'ceil'"),
    (partial(tb.quantize, X, "int8", zero_point=3), "scale=None"),
    (partial(tb.quantize, X, "int8", scale_rule="best"), "'best'"),
    (partial(tb.quantize, X, "fp8_e4m3", symmetric=False), "fp8_e4m3"),
    (partial(tb.quantize, X[:, :24], "nvfp4"), "multiple of 16 values, got shape [4, 24]"),
    (partial(tb.quantize, X[:, :16], "mxfp8"), "multiple of 32"),
    (partial(tb.quantize, X[:, :7], "int4"), "multiple of 2"),
    (partial(tb.quantize, X, "mxfp4", block="row"), "(1, 32)"),
    (partial(tb.quantize, X, "mxfp4", scale=1), "uint8 tensor"),
    (partial(tb.quantize, X, "mxfp4", scale=NVFP4.scale), "[4, 2]"),
    (partial(tb.quantize, X, "nvfp4", scale=NVFP4.scale), "uint8"),
    (partial(tb.quantize, X, "nvfp4", scale=torch.ones(4, 2)), "[4, 2]"),
    (partial(tb.quantize, X, "nvfp4", scale=1.0, zero_point=3), "no zero points"),
    (partial(tb.quantize, X, "nvfp4", symmetric=False), "nvfp4"),
    (partial(tb.quantize, X, "int4", scale=ONE.double()), "bfloat16 or torch.float16 or"),
    (partial(tb.quantize, X, "int4", scale=1.0, zero_point=-1), "-1"),
    (partial(tb.QuantizedTensor, "int4", (4, 33), BYTES, INT4.scale), "[4, 33]"),
    (partial(tb.QuantizedTensor, "nvfp4", (4, 16), BYTES, NVFP4.scale), "[4, 8]"),
    (partial(tb.QuantizedTensor, "nvfp4", (4, 32), BYTES, NVFP4.scale[:1, :1]), "[4, 2]"),
    (partial(tb.QuantizedTensor, "nvfp4", (4, 32), BYTES, NVFP4.scale.float()), "float32"),
    (partial(tb.QuantizedTensor, "int4", (4, 32), BYTES, INT4.scale, column_order=SUMS), "[6]"),
    (partial(tb.QuantizedTensor, "int4", (4, 32), BYTES, INT4.scale, column_order=X[0]), "float32"),
    (partial(tb.pack, ORDERED), "permutation"),
    (partial(tb.linear, X[:, :30], ORDERED), "30"),
    (partial(tb.linear, X[:, :16], NVFP4), "16"),
    (partial(tb.linear, X[:, :24], tb.quantize(X[:, :24], "int8"), activations="nvfp4"), "24"),
    (partial(tb.linear, X, NVFP4, activations="nvfp4", activation_block="row"), "'row'"),
    (partial(tb.linear, X, NVFP4, activations="nvfp4", activation_scale=torch.ones(4, 1)), "4"),
    (partial(tb.linear, X, NVFP4, activations="mxfp4", activation_scale=1.0), "1.0"),
    (partial(tb.nn.Linear, NVFP4, activations="mxfp4", activation_scale=1.0), "'mxfp4'"),
    (partial(tb.nn.Linear, NVFP4, activations="mxfp4", activation_block="row"), "'row'"),
    (partial(tb.nn.Linear, tb.quantize(X[:, :16], "int8"), activations="mxfp4"), "[4, 16]"),
    (partial(tb.QuantizedTensor, "int8", (4, 16), A, Q.scale), "[4, 32]"),
    (partial(tb.QuantizedTensor, "int8", (4, 32.0), A, Q.scale), "32.0"),
    (partial(tb.QuantizedTensor, "fp8_e5m2", (4, 32), A, Q.scale), "int8"),
    (partial(tb.QuantizedTensor, "int8", (4, 32), A), "NoneType"),
    (partial(tb.QuantizedTensor, "int8", (4, 32), A, Q.scale, block=(1, 8)), "[4, 1]"),
    (partial(tb.QuantizedTensor, "int8", (4, 32), A, Q.scale, global_scale=X[0]), "[32]"),
    (partial(tb.QuantizedTensor, "int8", (4, 32), A, Q.scale, column_order=SUMS), "column_order"),
    (partial(Q.dequantize, torch.float64), "float64"),
    (partial(Q.to, HALF), "float16"),
    (partial(Q.shard, 0, 0, 3), "3 equal"),
    (partial(Q.shard, 0, 2, 2), "rank=2"),
    (partial(Q.shard, 0, 0, 2.0), "2.0"),
    (partial(tb.pack, W.to("meta")), "device"),
    (partial(tb.pack, X), "Tensor"),
    (partial(tb.pack, tb.quantize(X[0], "int8")), "[32]"),
    (partial(tb.pack, W, activations="fp7"), "'fp7'"),
    (partial(tb.linear, X[:, :31], W), "31"),
    (partial(tb.linear, X[:, :31], tb.pack(W)), "31"),
    (partial(tb.linear, X.double(), W), "float64"),
    (partial(tb.linear, A, W), "int8"),
    (partial(tb.linear, X[0, 0], W), "scalar"),
    (partial(tb.linear, X.to_sparse(), W), "sparse"),
    (partial(tb.linear, X, W.to("meta")), "cpu and meta"),
    (partial(tb.linear, X, W, torch.ones(6, device="meta")), "cpu and meta"),
    (partial(tb.linear, X, X), "Tensor"),
    (partial(tb.linear, X, W, torch.ones(5)), "5"),
    (partial(tb.linear, X, W, SUMS), "int32"),
    (partial(tb.linear, X, W, torch.ones(1, 6)), "[1, 6]"),
    (partial(tb.linear, X, W, out_dtype=torch.int32), "int32"),
    (partial(tb.linear, X, W, activations="fp7"), "'fp7'"),
    (partial(tb.linear, Q, W, activations="int8"), "'int8'"),
    (partial(tb.linear, X, W, activation_block="row"), "activations=None"),
    (partial(tb.linear, X, W, activations="int8", activation_scale=torch.ones(3, 1)), "3"),
    (partial(tb.nn.Linear, X), "Tensor"),
    (partial(tb.nn.Linear, tb.quantize(X[0], "int8")), "[32]"),
    (partial(tb.nn.Linear, W, torch.ones(5)), "[5]"),
    (partial(tb.nn.Linear, W, SUMS), "int32"),
    (partial(tb.nn.Linear, W, activations="fp7"), "'fp7'"),
    (partial(tb.nn.Linear, W, activations=None, activation_scale=1.0), "activations=None"),
    (partial(tb.nn.Linear, W, activation_scale=torch.ones(4, 1)), "[4, 1]"),
    (partial(tb.nn.Linear, W, activation_scale=1.0, activation_block="row"), "'row'"),
    (partial(tb.nn.Linear.from_float, torch.nn.ReLU(), "int8"), "ReLU"),
    (partial(vllm.scaled_fp8_quant, A), "int8"),
    (partial(vllm.scaled_fp8_quant, X[None]), "[1, 4, 32]"),
    (partial(vllm.scaled_fp8_quant, X, ONE.double()), "float64"),
    (partial(vllm.scaled_fp8_quant, X, ONE.to("meta")), "meta"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(4)), "[4]"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(3, 1)), "[3, 1]"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(4, 2), group_shape=(1, 8)), "(1, 8)"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(8), group_shape=(1, 16)), "[8]"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(4), group_shape=(1, 0)), "(1, 0)"),
    (partial(vllm.scaled_fp8_quant, X, None, None, torch.ones(2), True), "[2]"),
    (partial(vllm.scaled_fp8_quant, X, num_token_padding=17, output=X.to(E4M3)), "17"),
    (partial(vllm.scaled_fp8_quant, X, output=X[:2].to(E4M3)), "[2, 32]"),
    (partial(vllm.scaled_fp8_quant, X, output=X[0].to(E4M3).expand(4, 32)), "strides"),
    (partial(vllm.scaled_fp8_quant, X, torch.ones(4), group_shape=(1.0, -1)), "(1.0, -1)"),
    (partial(vllm.per_token_group_quant_fp8, X, 16, None), "None"),
    (partial(vllm.per_token_group_quant_fp8, X, 0), "got 0"),
    (partial(vllm.per_token_group_quant_fp8, X, 16, -1.0), "-1"),
    (partial(vllm.per_token_group_quant_fp8, X, 16, dtype=HALF), "float16"),
    (
        partial(vllm.per_token_group_quant_fp8, X, 16, 0, torch.float8_e5m2, out_q=X.to(E4M3)),
        "e4m3",
    ),
    (partial(vllm.scaled_int8_quant, X, torch.ones(4)), "[4]"),
    (partial(vllm.scaled_int8_quant, X, ONE, symmetric=False), "no azp"),
    (partial(vllm.scaled_int8_quant, X, ONE, SUMS[:1]), "symmetric=True"),
    (partial(vllm.scaled_int8_quant, X, ONE, ONE, False), "float32"),
    (partial(vllm.cutlass_scaled_mm, X, B, ONE, ONE, HALF), "float32"),
    (partial(vllm.cutlass_scaled_mm, X.to(E4M3), B, ONE, ONE, HALF), "e4m3"),
    (partial(vllm.cutlass_scaled_mm, A, B.T, ONE, ONE, HALF), "[6, 32]"),
    (partial(vllm.cutlass_scaled_mm, A, B.to("meta"), ONE, ONE, HALF), "meta"),
    (partial(vllm.cutlass_scaled_mm, A, B, torch.ones(3), ONE, HALF), "[3]"),
    (partial(vllm.cutlass_scaled_mm, A, B, ONE, ONE, torch.int32), "int32"),
    (partial(vllm.cutlass_scaled_mm, A, B, ONE, ONE, HALF, torch.ones(5)), "[5]"),
    (partial(vllm.cutlass_scaled_mm_azp, A, B, ONE, ONE, HALF, None), "NoneType"),
    (partial(vllm.cutlass_scaled_mm_azp, A, B, ONE, ONE, HALF, SUMS.long()), "int64"),
    (partial(vllm.cutlass_scaled_mm_azp, A, B, ONE, ONE, HALF, SUMS, SUMS), "[6]"),
    (partial(vllm.scaled_fp4_quant, X[:, :24], ONE), "multiple of 16"),
    (partial(vllm.scaled_fp4_quant, X, 1.0), "float"),
    (partial(vllm.cutlass_scaled_fp4_mm, BYTES, BYTES, SF, SF[:8], ONE, HALF), "block_scale_b"),
    (partial(vllm.cutlass_scaled_fp4_mm, *GEMM, torch.int8), "int8"),
    (partial(trtllm.fp4_quantize, X[:, :24], ONE, 16), "multiple of 16"),
    (partial(trtllm.fp4_quantize, X[:, :24], ONE, 16, True), "multiple of 16"),
    (partial(trtllm.fp4_quantize, X[:, :16], ONE, 32, True), "multiple of 32"),
    (partial(trtllm.fp4_quantize, X, ONE, 32), "32 with ue4m3"),
    (partial(trtllm.fp4_quantize, X, ONE, 8, True), "8 with ue8m0"),
    (partial(trtllm.fp4_quantize, X, None, 16), "NoneType"),
    (partial(trtllm.fp4_quantize, X, torch.ones(4), 16), "[4]"),
    (partial(trtllm.fp4_quantize, A, ONE, 16), "int8"),
    (partial(TO_FLOAT, BYTES, SF[:8], ONE, 16, 1), "512 bytes"),
    (partial(TO_FLOAT, BYTES, SF, ONE, 16, 1, False), "8 bytes"),
    (partial(TO_FLOAT, BYTES, SF, ONE, 16, 2), "got 2"),
    (partial(TO_FLOAT, BYTES[:, :8], SF, ONE, 32, 0), "multiple of 32"),
    (partial(trtllm.fp4_gemm, BYTES, BYTES, NVFP4.scale, SF, ONE), "mat1Scale must hold 512"),
    (partial(trtllm.fp4_gemm, BYTES[:, :12], BYTES[:, :12], SF, SF, ONE), "multiple of 16"),
    (partial(trtllm.fp4_gemm, BYTES, BYTES.T, SF, SF, ONE), "[16, 4]"),
    (partial(trtllm.fp4_gemm, X, *GEMM[1:]), "float32"),
    (partial(trtllm.fp4_gemm, *GEMM[:4], ONE.to("meta")), "meta"),
    (partial(trtllm.fp4_gemm, *GEMM, True), "sfUseUE8M0=True"),
    (partial(trtllm.FP4GemmRunner.get_instance, torch.int8), "int8"),
    (partial(trtllm.FP4GemmRunner, HALF, "meta"), "'meta'"),
    (partial(RUNNER.run_profile, 32, 32, []), "[]"),
    (partial(RUNNER.run_profile, 32, 32, [4, 0]), "[4, 0]"),
    (partial(RUNNER.run_profile, 32, 24, [1]), "k=24"),
    (partial(RUNNER.get_best_config_id, 1, 32, 64), "m=1, n=32, k=64"),
    (partial(RUNNER.run_gemm, *GEMM, False, -2), "-2"),
    (partial(RUNNER.run_gemm, *GEMM, False, RUNNER.get_num_configs()), "configIdx"),
    (partial(sglang.int8_scaled_mm, X.to(E4M3), B, ONE, ONE, HALF), "e4m3"),
    (partial(sglang.int8_scaled_mm, A, B, ONE, torch.ones(7), HALF), "[7]"),
    (partial(sglang.int8_scaled_mm, A, B, ONE.half(), ONE, HALF), "float16"),
    (partial(sglang.fp8_scaled_mm, A, B, ONE, ONE, HALF), "int8"),
    (partial(sglang.fp8_blockwise_scaled_mm, X.to(E4M3), X.to(E4M3).T, X, ONE, HALF), "[4, 32]"),
    (partial(sglang.cvt_fp8_e4m3, SUMS), "int32"),
    (partial(aiter.per_tensor_quant, X, HALF), "float16"),
    (partial(aiter.per_tensor_quant, X, E4M3, torch.ones(4)), "[4]"),
    (partial(aiter.rocm_aiter_per_tensor_quant, A[:2], X, ONE, False), "[2, 32]"),
    (partial(aiter.rocm_aiter_per_token_quant, X, E4M3, torch.ones(3)), "[3]"),
    (partial(aiter.rocm_aiter_group_fp8_quant, X, -4), "-4"),
]


@pytest.mark.parametrize(
    ("call", "value"), CASES, ids=[f"{call.func.__name__}-{value}" for call, value in CASES]
)
def test_bad_argument(call, value):
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    name, _, rule = str(caught.value).partition(": ")
    assert name.startswith("tightbit.") and name.endswith(f".{call.func.__name__}")
    assert "got" in rule and value in rule
