"""Baselines against ``finetune``, each under a small copy of its own paper's protocol."""
