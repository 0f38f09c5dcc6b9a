"""Which bytes does a model hold?"""
