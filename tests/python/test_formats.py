"""The file readers against the formats' own packages, and against damaged files."""

import json
import resource
import runpy
import struct
import subprocess

import gguf
import numpy as np
import pytest
from conftest import PROGRAM, ROOT
from safetensors.numpy import load_file, save_file

BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS NVFP4 MXFP4"
GRID_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
MEMORY_CAP = 256 << 20


def convert(source, target):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    command = [PROGRAM.with_name("dequantize_file"), source, target]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, preexec_fn=cap_memory)


def read_values(source):
    target = source.parent / "values.out"
    result = convert(source, target)
    assert result.returncode == 0, result.stderr
    if source.suffix == ".gguf":
        return load_file(target)
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(target).tensors}


def refusal(source):
    target = source.parent / "values.out"
    result = convert(source, target)
    assert (result.returncode, result.stderr.count("\n"), target.exists()) == (1, 1, False), result.stderr
    return result.stderr


def write_gguf(path, tensors, kind=None, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def some_tensors():
    random = np.random.default_rng(0)
    shapes = {"a": (3, 5), "b": (7,), "c": (2, 3, 4), "d": (1, 9), 'é\\"': (2, 2)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(got[name], expected[name], strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *BLOCK_TYPES.split(), *GRID_TYPES.split()])
def test_random_blocks_decode_exactly_as_in_the_gguf_package(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(kind.value).integers(0, 256, (64, 2048 // values * size), np.uint8)
    if name == "NVFP4":  # Its scales are unsigned.
        stored.reshape(-1, size)[:, :4] &= 0x7F
    write_gguf(tmp_path / "m.gguf", {"t": stored}, kind)
    expected = gguf.dequantize(stored, kind)
    assert np.isfinite(expected).mean() > 0.9
    assert_same(read_values(tmp_path / "m.gguf"), {"t": expected})


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_gguf_shapes_and_alignments(tmp_path, alignment):
    write_gguf(tmp_path / "m.gguf", some_tensors(), alignment=alignment)
    assert_same(read_values(tmp_path / "m.gguf"), some_tensors())


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", some_tensors(), split_max_tensors=2)
    return sorted(tmp_path.glob("m-*-of-00003.gguf"))


@pytest.mark.parametrize("given", [0, 1, 2])
def test_any_part_opens_a_split_gguf(parts, given):
    assert_same(read_values(parts[given]), some_tensors())


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    assert f"part 2 of 3 is missing: {parts[1]}" in refusal(parts[0])


def test_a_part_under_the_wrong_number(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    assert "named part 2 of 3, but its header says otherwise" in refusal(parts[0])


def test_a_renamed_part(parts):
    assert "should end like -00001-of-00003.gguf" in refusal(parts[0].rename(parts[0].with_name("model.gguf")))


def text(content):
    return struct.pack("<Q", len(content)) + content


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}qIQ", len(shape), *shape, kind, offset)


def gguf_bytes(keys=(), tensors=(), version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return header + b"".join(keys) + b"".join(tensors) + bytes(128)


PLACEHOLDERS = {
    "is empty": b"",
    "web page": b"<!DOCTYPE html><title>Sign in</title>",
    "LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
}

DAMAGED_GGUF = PLACEHOLDERS | {
    "not a GGUF file": b"GGML" + bytes(40),
    "GGUF version 4": gguf_bytes(version=4),
    "big-endian": gguf_bytes(version=3 << 24),
    "keys, and the limit is 65536": gguf_bytes(counts=(0, 1 << 60)),
    "tensors, and the limit is 1048576": gguf_bytes(counts=(1 << 60, 0)),
    "bytes for a name": gguf_bytes([struct.pack("<Q", 1 << 20)]),
    "header reaches past its end": gguf_bytes([key(b"k", 8, struct.pack("<Q", (1 << 64) - 1))]),
    "is truncated: its header": gguf_bytes([key(b"k", 9, struct.pack("<IQ", 8, 1 << 23))]),
    "values in an array": gguf_bytes([key(b"k", 9, struct.pack("<IQ", 10, 1 << 61))]),
    "nests arrays more than 4 deep": gguf_bytes([key(b"k", 9, struct.pack("<IQ", 9, 1) * 100_000)]),
    "'k\\x1b\\x0a' has the unknown type 13": gguf_bytes([key(b"k\x1b\n", 13, b"")]),
    "key 'k' appears twice": gguf_bytes([key(b"k", 0, b"1")] * 2),
    "general.alignment is 0": gguf_bytes([key(b"general.alignment", 4, bytes(4))]),
    "'general.alignment' should hold an integer": gguf_bytes([key(b"general.alignment", 8, text(b"32"))]),
    "9 dimensions": gguf_bytes(tensors=[tensor(shape=(1,) * 9)]),
    "impossible dimension, -1": gguf_bytes(tensors=[tensor(shape=(-1,))]),
    "more than 17592186044416 values": gguf_bytes(tensors=[tensor(shape=(1 << 30,) * 3)]),
    "Q4_K needs a multiple of 256": gguf_bytes(tensors=[tensor(shape=(32, 8), kind=12)]),
    "not aligned to 32 bytes": gguf_bytes(tensors=[tensor(offset=4)]),
    "tensor 't' reaches past its end": gguf_bytes(tensors=[tensor(offset=(1 << 64) - 32)]),
    "'t' and 'u' overlap": gguf_bytes(tensors=[tensor(shape=(16,)), tensor(b"u", offset=32)]),
    "tensor 't' appears twice": gguf_bytes(tensors=[tensor(), tensor(offset=32)]),
    "has type TQ1_0, which is not supported": gguf_bytes(tensors=[tensor(shape=(256,), kind=34)]),
    "has type 99 (unknown)": gguf_bytes(tensors=[tensor(kind=99)]),
}


def test_the_hand_built_gguf_is_valid_when_undamaged(tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf_bytes([key(b"k", 0, b"1")], [tensor()], version=2))
    assert_same(read_values(tmp_path / "m.gguf"), {"t": np.zeros(8, np.float32)})


@pytest.mark.parametrize("message", DAMAGED_GGUF)
def test_damaged_gguf(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(DAMAGED_GGUF[message])
    assert message in refusal(tmp_path / "m.gguf")


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def safetensors_bytes(data=bytes(16), **entries):
    return text(json.dumps(entries).encode()) + data


def test_safetensors_types_at_odd_offsets(tmp_path):
    codes = np.arange(256, dtype=np.uint8)
    halves = np.arange(1 << 16, dtype=np.uint16)
    (tmp_path / "m.safetensors").write_bytes(
        safetensors_bytes(
            b"\x07" + codes.tobytes() + 2 * halves.tobytes(),
            byte=entry("U8", [1], [0, 1]),
            fp8=entry("F8_E4M3", [256], [1, 257]),
            f16=entry("F16", [1 << 16], [257, 257 + (1 << 17)]),
            bf16=entry("BF16", [1 << 16], [257 + (1 << 17), 257 + (1 << 18)]),
        )
    )
    exponent, mantissa = (codes >> 3 & 15).astype(int), codes & 7
    fp8 = np.where(codes > 127, -1, 1) * np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    expected = {"byte": [7], "fp8": fp8, "f16": halves.view(np.float16)}
    expected["bf16"] = (halves.astype(np.uint32) << 16).view(np.float32)
    assert_same(read_values(tmp_path / "m.safetensors"), {k: np.asarray(v, np.float32) for k, v in expected.items()})


DAMAGED_SAFETENSORS = PLACEHOLDERS | {
    "it has only 5 bytes": bytes(5),
    "not a safetensors file": b"PK\x03\x04" + bytes(40),
    "and the limit is 100000000": struct.pack("<Q", 1 << 63) + b"{}",
    "header reaches past its end": struct.pack("<Q", 100) + b"{}",
    "invalid JSON": text(b'{"t": '),
    "nested more than 8": text(b'{"t":' + b"[" * 100_000),
    "has no dtype": safetensors_bytes(t=[1]),
    "shape of tensor 't' is not a list of sizes": safetensors_bytes(t=entry(shape=[-2])),
    "data_offsets of tensor 't' is not a list of sizes": safetensors_bytes(t=entry(offsets=[0, 1 << 63])),
    "not a start and an end": safetensors_bytes(t=entry(offsets=[8, 0])),
    "has 12 bytes, but its shape and type need 8": safetensors_bytes(t=entry(offsets=[0, 12])),
    "impossible dimension": safetensors_bytes(t=entry(shape=[1 << 62])),
    "tensor 't' reaches past its end": safetensors_bytes(t=entry(offsets=[12, 20])),
    "overlap": safetensors_bytes(t=entry(), u=entry(offsets=[4, 12])),
    "has type 'F64', which is not supported": safetensors_bytes(t=entry("F64", [1])),
}


@pytest.mark.parametrize("message", DAMAGED_SAFETENSORS)
def test_damaged_safetensors(tmp_path, message):
    (tmp_path / "m.safetensors").write_bytes(DAMAGED_SAFETENSORS[message])
    assert message in refusal(tmp_path / "m.safetensors")


def write_index(folder, weight_map, encoding="utf-8"):
    content = json.dumps({"weight_map": weight_map}, indent=1).replace("\n", "\r\n")
    (folder / "model.safetensors.index.json").write_bytes(content.encode(encoding))


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    weight_map = {name: f"shard-{index % 2}.safetensors" for index, name in enumerate(some_tensors())}
    for shard in set(weight_map.values()):
        save_file(
            {name: values for name, values in some_tensors().items() if weight_map[name] == shard}, folder / shard
        )
    write_index(folder, weight_map)
    return folder, weight_map


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharded_safetensors(sharded, encoding):
    write_index(*sharded, encoding)
    assert_same(read_values(sharded[0]), some_tensors())


def test_shards_may_be_links_as_in_the_download_cache(sharded, tmp_path):
    shard = sharded[0] / "shard-0.safetensors"
    shard.symlink_to(shard.rename(tmp_path / "blob"))
    assert_same(read_values(sharded[0]), some_tensors())


def test_a_missing_shard_or_tensor_is_named(sharded):
    folder, weight_map = sharded
    write_index(folder, weight_map | {"e": "shard-0.safetensors"})
    assert "shard-0.safetensors lacks tensor 'e'" in refusal(folder)
    (folder / "shard-0.safetensors").unlink()
    assert "shard-0.safetensors is missing" in refusal(folder)


@pytest.mark.parametrize("name", ["../outside", "{parent}/outside", "x/../../outside", "..\\outside", "a\0b", ""])
def test_an_index_cannot_name_a_file_outside_its_folder(sharded, tmp_path, name):
    folder, weight_map = sharded
    save_file({"e": np.ones(1, np.float32)}, tmp_path / "outside")
    write_index(folder, weight_map | {"e": name.format(parent=tmp_path)})
    assert "names a file outside its folder" in refusal(folder)


def test_an_index_with_too_many_shards(sharded):
    write_index(sharded[0], {str(index): str(index) for index in range(5000)})
    assert "more than 4096 files" in refusal(sharded[0])


def test_ten_times_the_tensors_take_about_ten_times_the_time(tmp_path):
    def seconds(count):
        entries = {f"t{index}": entry(offsets=[8 * index, 8 * index + 8]) for index in range(count)}
        (tmp_path / "m.safetensors").write_bytes(safetensors_bytes(bytes(8 * count), **entries))
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert convert(tmp_path / "m.safetensors", tmp_path / "m.gguf").returncode == 0
        assert convert(tmp_path / "m.gguf", tmp_path / "back.safetensors").returncode == 0
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    assert seconds(100_000) < 30 * seconds(10_000)


def test_the_codebooks_are_those_of_the_gguf_package():
    script = runpy.run_path(ROOT / "tools" / "make_grids.py")
    assert script["TARGET"].read_text() == script["header"]()
