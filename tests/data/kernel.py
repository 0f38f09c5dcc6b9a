import triton
import triton.language as tl


@triton.jit
def add_one(values):
    places = values + tl.arange(0, 16)
    tl.store(places, tl.load(places) + 1)
