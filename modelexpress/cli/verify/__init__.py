"""`modelexpress verify`. `started.py` starts two replicas to compare, and `running.py` takes two that are running.

It may use what `cli` may. Only `started.py` needs torch and vLLM.
"""
