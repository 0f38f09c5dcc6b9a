"""What loading does to a newly constructed model: from storage on a source, and with placeholders on a target.

It may use the rest of `model`.
"""
