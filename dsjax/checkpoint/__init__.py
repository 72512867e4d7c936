"""Checkpoints in and out, in the layout that DeepSeek and Z.ai publish."""
