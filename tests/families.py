"""The supported model families, each as the few config fields that set it apart. Shrink them with `tiny_config`."""

GROUPED = {"num_attention_heads": 32, "num_key_value_heads": 8}

FAMILIES = {
    model_type: {"model_type": model_type, **traits}
    for model_type, traits in {
        "llama": GROUPED,
        "mistral": {**GROUPED, "sliding_window": 4096},
        "mixtral": {**GROUPED, "num_local_experts": 8},
        "qwen2": GROUPED,
        "qwen3": {**GROUPED, "tie_word_embeddings": True},
        "gemma": {},
        "phi3": {},
        "falcon": {"multi_query": True, "parallel_attn": True},
        "opt": {
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "word_embed_proj_dim": 512,
            "do_layer_norm_before": False,
        },
        "gpt2": {},
        "gpt_neox": {},
    }.items()
}
