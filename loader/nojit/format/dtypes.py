"""Element types, under the names that NumPy, JAX and torch share."""

# For `tpu` and `cpu` alone. NumPy keeps each 4-bit element in a byte, and a device packs them.
XLA_ONLY_DTYPES = ("int4", "uint4", "float4_e2m1fn", "float8_e8m0fnu")

ITEMSIZES = {
    **dict.fromkeys(XLA_ONLY_DTYPES, 1),
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int16": 2,
    "uint16": 2,
    "bfloat16": 2,
    "float16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
}


def known_dtype(name: str) -> str:
    if name not in ITEMSIZES:
        raise ValueError(f"expected one of {', '.join(ITEMSIZES)}; found {name!r}")
    return name
