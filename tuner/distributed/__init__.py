"""Launching, ZeRO configs, engines and collectives. The only package that imports DeepSpeed."""
