def rotary_embedding(*args, **kwargs):
    raise NotImplementedError("SGLang is expected to use its own rotary embedding on this CPU")
