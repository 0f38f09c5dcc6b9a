"""The constants of xxh3, as its specification gives them, and where our kernels find them."""

import numpy as np

DIGEST_BYTES = 16
# Inputs up to this size use other formulas, which the kernels leave to the host.
LONGEST_SHORT_INPUT = 240
BLOCK_BYTES = 1024
TILE_BLOCKS = 64  # One program sums this many blocks.

PRIME32 = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D)
PRIME64 = (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
AVALANCHE = 0x165667919E3779F9
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_INITIAL = np.array([PRIME32[2], *PRIME64[:4], PRIME32[1], PRIME64[4], PRIME32[0]], "<u8")

# Stripe `s` of a block uses the eight words from `s` on. The other uses of the secret start at these words.
SCRAMBLE_KEYS, LAST_STRIPE_KEYS, MERGE_KEYS, INITIAL_LANES = 16, 24, 32, 48
KEYS = np.frombuffer(_SECRET + _SECRET[121:185] + _SECRET[11:75] + _SECRET[117:181] + _INITIAL.tobytes(), "<i8")
