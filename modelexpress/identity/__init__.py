"""Which weights are these?"""
