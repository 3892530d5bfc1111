"""The settings of TRL (1.20) and verl (0.8), and what to say to someone who types one.

Each key of the three tables lists names that share an answer. A name may have a `*`. verl's are the ends of its dotted
keys, as short as they can be without a clash. Whatever stands in backticks is ours, and a test checks that it exists.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

VERL_SECTIONS = (
    *("actor_rollout_ref", "algorithm", "critic", "custom_reward_function", "data", "global_profiler", "ray_kwargs"),
    *("reward_manager", "reward_model", "trainer", "transfer_queue", "actor", "model", "ref", "rollout", "optim"),
)

# Each completes "Here that is ...".
_OURS = {
    # The model, the data and the rewards
    "model_name model_name_or_path model.path path": "`model`",
    "lora_adapter_path": "`model`, which may be an adapter. It is merged, and `lora` trains a new one on top",
    "trust_remote_code": "`trust_remote_code`",
    "output_dir default_local_dir": "`out`",
    "train_dataset dataset train_files": "`tasks.NAME.data`: a data set, a file, a pattern or a list of files",
    "dataset_name dataset_config dataset_train_split": '`tasks.NAME.data`, as "owner/name:config:split"',
    "eval_dataset val_files dataset_test_split": "`tasks.NAME.eval_data`",
    "prompt_key": '`tasks.NAME.columns`, as {messages = "COLUMN"}',
    "chat_template_kwargs apply_chat_template_kwargs apply_chat_template_kwargs.*": "`tasks.NAME.template_args`",
    "custom_chat_template": "`tasks.NAME.chat_template`",
    "reward_funcs": "`tasks.NAME.reward`. The functions work unchanged, and a model is `rewards.reward_model`",
    "custom_reward_function custom_reward_function.*": '`tasks.NAME.reward`, as "file.py:name". It works unchanged',
    "reward_fn_key reward_manager reward_manager.* reward_loop_*": (
        "`tasks.NAME.reward`. None is chosen by data_source: give each source a task, or branch in your function"
    ),
    "reward_model reward_model.* reward_processing_classes": (
        '`tasks.NAME.reward`, as {name = "reward_model", model = "owner/name"}. It uses its own tokenizer, and runs '
        "in the task's reward pool"
    ),
    "sandbox_fusion.* reward_model.sandbox_fusion.*": "`rewards.unit_tests`, which has a sandbox of its own",
    "reward_weights": "`tasks.NAME.reward_weights`, a dict by the rewards' names",
    "tools tool_config_path": "`tasks.NAME.agent`, made by `tools.agent` from typed functions",
    "environment_factory": "`tasks.NAME.agent`, made by `envs.trl`",
    "rollout_func multi_turn.* agent.* interaction_config_path default_agent_loop agent_loop_config_path "
    "max_parallel_calls max_tool_response_length tool_response_truncate_side use_inference_chat_template": (
        "`tasks.NAME.agent`: one function that plays the episode, or `tools.agent`"
    ),
    "max_tool_calling_iterations max_turns max_assistant_turns multi_turn.max_assistant_turns max_user_turns": (
        "max_turns of `tools.agent` or `envs.trl`. It counts replies, so it is one more than TRL's iterations"
    ),
    "custom_cls.* datagen.*": "`tasks.NAME.data`, which may be any iterable of dicts, or a function of a seed",
    "data.sampler.* train_sampling_strategy": "`selection`. By default the examples are shuffled",
    # Sampling
    "max_completion_length max_response_length response_length max_new_tokens": (
        "`tasks.NAME.max_tokens`, for each reply and not for all the turns together"
    ),
    "max_prompt_length prompt_length max_length max_model_len vllm_max_model_length": (
        "`tasks.NAME.max_context`, for a prompt and its reply together"
    ),
    "num_generations n rollout_n": "`group_size`",
    "num_generations_eval val_kwargs.n": "`eval_samples`",
    "temperature": "`temperature`",
    "top_p": "`top_p`",
    "top_k": "`top_k`. Leave it out for all tokens",
    "min_p": "`min_p`",
    "val_kwargs.temperature val_kwargs.do_sample": "`eval_temperature`. 0 is greedy",
    "val_kwargs.top_p": "`eval_top_p`",
    "val_kwargs.top_k": "`eval_top_k`. 0 keeps all tokens",
    "generation_kwargs": "`temperature`, `top_p`, `top_k` and `min_p`. An agent gives stop strings to `policy.chat`",
    "vllm_structured_outputs_regex": "response_format or choices, which an agent gives to `policy.chat`",
    "over_sample_rate": "`spare_groups`, a number of groups",
    "seed data_seed data_loader_seed fsdp_config.seed": "`seed`, for the data and the sampling alike",
    # Steps and batches
    "max_steps total_training_steps": "`steps`. A step has `minibatches` times `passes` updates, and TRL counts those",
    "num_train_epochs total_epochs": "`epochs`, a whole number",
    "train_batch_size batch_size gen_batch_size": "`groups_per_step`, which counts examples",
    "generation_batch_size per_device_train_batch_size gradient_accumulation_steps": (
        "`groups_per_step`, which counts examples on all devices: TRL's generation batch divided by `group_size`. "
        "Its updates are `minibatches`, and memory is set apart from both, by `micro_batch_tokens`"
    ),
    "steps_per_generation": "`minibatches`, which is steps_per_generation / gradient_accumulation_steps",
    "ppo_mini_batch_size": "`minibatches`, which is their number: train_batch_size / ppo_mini_batch_size",
    "num_iterations ppo_epochs": "`passes`",
    "ppo_max_token_len_per_gpu ppo_micro_batch_size* micro_batch_size* use_dynamic_bsz auto_find_batch_size": (
        "`micro_batch_tokens`, which counts tokens, never changes the gradient, and is halved if memory runs out"
    ),
    # The optimizer
    "learning_rate lr": "`lr`",
    "warmup_steps lr_warmup_steps lr_warmup_steps_ratio warmup_ratio": "`warmup_steps`, a number of steps",
    "lr_scheduler_type warmup_style": '`lr_decay`: "none" for constant, "linear" or "cosine"',
    "optim optimizers optimizer optimizer_impl": '`optimizer.name`: "adamw", "muon" or a torch optimizer\'s class',
    "optim_args override_optimizer_config": "`optimizer.args`",
    "adam_beta1 adam_beta2 betas": "`optimizer.betas`, a pair. Unset it is [0.9, 0.95], and theirs is [0.9, 0.999]",
    "adam_epsilon eps": "`optimizer.eps`",
    "weight_decay": "`optimizer.weight_decay`. It skips biases and norms as TRL does, unless `optimizer.decay_all`",
    "max_grad_norm clip_grad grad_clip": "`optimizer.clip`",
    "peft_config use_peft lora_r lora_rank": "`lora`: a rank, or a table of rank, alpha and targets",
    "lora_alpha": "`lora.alpha`, which is 32 unless it is set",
    "lora_target_modules target_modules exclude_modules": "`lora.targets`: a list of names, or a regular expression",
    "freeze_vision_tower": "`train_vision`, which means the opposite. The tower is frozen unless it is set",
    # The algorithm
    "algorithm": "`advantage` and `loss`",
    "adv_estimator": '`advantage`, such as `advantage = "grpo"`, `advantage = "rloo"` or `advantage = "reinforce_pp"`',
    "scale_rewards norm_adv_by_std_in_grpo": '`advantage`: `advantage = "dr_grpo"` does not divide by the deviation',
    "multi_objective_aggregation": '`advantage`: `advantage = "gdpo"` is normalize_then_sum',
    "gamma lam": '`advantage`, as in `advantage = {name = "gae", gamma = 1.0, lam = 0.95}`',
    "critic critic.* critic_warmup cliprange_value max_critic_ckpt_to_keep": (
        '`advantage = {name = "gae", value_lr = 0.003}`, whose critic is a head on the policy, with no other settings'
    ),
    "loss_type": (
        '`loss` and `aggregation`. With `loss = "ppo"`, dapo is `aggregation = "token_mean"`, grpo is '
        '`aggregation = "episode_mean"` and dr_grpo is `aggregation = "fixed_length"`. There is also `loss = "cispo"`'
    ),
    "loss_mode": '`loss`: `loss = "ppo"` is vanilla, and there are `loss = "gspo"` and `loss = "cispo"`',
    "importance_sampling_level": '`loss`: `loss = "gspo"` is the level of the sequence',
    "epsilon epsilon_high delta clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c": (
        '`loss`, as in `loss = {name = "ppo", clip_low = 0.2, clip_high = 0.28, dual_clip = 3.0}`. The default is '
        "another loss, DPPO"
    ),
    "loss_agg_mode loss_scale_factor": '`aggregation`, such as `aggregation = "token_mean"`',
    "beta kl_loss_coef use_kl_loss": "`kl`, the weight of a term in the loss. 0 turns it off",
    "kl_coef kl_ctrl.kl_coef": "`kl`, which is a term in the loss, and not a penalty in the reward",
    "entropy_coef entropy_coeff": "`entropy_bonus`",
    "vllm_importance_sampling_* rollout_correction.* rollout_is rollout_is_* rollout_rs* bypass_mode": (
        '`loss_weights`, as in `loss_weights = {name = "truncated_is", level = "token", cap = 2.0}` or '
        '`loss_weights = "masked_is"`. The default loss needs none, since its ratio is against the sampler'
    ),
    "filter_groups filter_groups.*": '`group_filter = "dapo"`, which needs `steps`',
    "overlong_buffer overlong_buffer.* reward_model.overlong_buffer.* reward_model.reward_kwargs.overlong_buffer*": (
        '`shaping = {name = "overlong", buffer = 0.2, penalty = 1.0}`'
    ),
    # Evaluation, checkpoints and logs
    "eval_steps eval_strategy evaluation_strategy eval_delay test_freq": "`eval_every`, in steps",
    "val_only do_eval do_predict": "`rollwright eval`. A run also evaluates every task that has `tasks.NAME.eval_data`",
    "val_max_samples": "`tasks.NAME.eval_data`, cut to size. `rollwright eval` and evaluate also take a limit",
    "train_max_samples": '`tasks.NAME.data`, cut to size: "owner/name:train[:500]", or a slice of `load_data`',
    "load_best_model_at_end metric_for_best_model greater_is_better": "`keep_best`, by the held-out reward",
    "early_stopping_patience": "`patience`",
    "save_steps save_strategy save_freq": "`checkpoint_every`, in steps. Unset it is every ten minutes",
    "save_total_limit max_actor_ckpt_to_keep": "`keep_checkpoints`",
    "resume_from_checkpoint resume_from_path resume_mode": (
        "`out`: the same command resumes the run that is there. `rollwright fork` starts from an earlier step"
    ),
    "report_to logger": "`trackers`",
    "run_name experiment_name project project_name": (
        "`out`, whose name is the run's. For W&B, set WANDB_NAME and WANDB_PROJECT"
    ),
    # Devices
    "bf16 fp16 dtype torch_dtype fsdp_config.dtype bf16_full_eval fp16_full_eval": "`precision`, for the whole run",
    "gradient_checkpointing enable_gradient_checkpointing": "`activation_checkpointing`",
    "torch_compile use_torch_compile fsdp_config.use_torch_compile": "`compile`",
    "use_vllm rollout.name vllm sglang": '`pools.NAME.backend` of a sampler pool, "vllm" or "sglang"',
    "vllm_mode vllm_enable_sleep_mode hybrid_engine free_cache_engine": (
        "`pools.NAME.takes_turns` of a sampler pool, to share the learner's GPUs. Without it, it has its own"
    ),
    "vllm_server_base_url vllm_server_host vllm_server_port": "`pools.NAME.url` of a sampler pool",
    "vllm_tensor_parallel_size tensor_model_parallel_size tensor_parallel_size": "`pools.NAME.gpus` of a sampler pool",
    "data_parallel_size": "`pools.NAME.replicas` of a sampler pool",
    "vllm_gpu_memory_utilization gpu_memory_utilization vllm_model_impl engine_kwargs engine_kwargs.* enforce_eager "
    "max_num_batched_tokens max_num_seqs enable_chunked_prefill cudagraph_capture_sizes scheduling_policy": (
        "`pools.NAME.engine_args` of a vLLM or SGLang pool, under the server's own name for it"
    ),
    "fsdp fsdp_config fsdp_config.* fsdp_size strategy deepspeed accelerator_config forward_prefetch use_orig_params "
    "reshard_after_forward min_num_params": (
        "`pools.NAME.replicas` of a learner pool, which shards with FSDP. There is no DeepSpeed or Megatron"
    ),
    "optimizer_offload offload_policy fsdp_config.optimizer_offload fsdp_config.offload_policy": (
        "`pools.NAME.offload` of a learner pool"
    ),
    "n_gpus_per_node nnodes ray_kwargs.*": '`pools.NAME.replicas`, with `runtime = "ray"` for several machines',
    "use_cpu device": "`pools.NAME.gpus`. With CUDA_VISIBLE_DEVICES empty, everything runs on the CPU",
    "num_workers agent.num_workers reward_model.num_workers": "`pools.NAME.replicas` of an agent or reward pool",
}

# Each completes "It is not needed: ...".
_UNNEEDED = {
    "args": "give each setting by itself",
    "processing_class tokenizer tokenizer_path hf_config_path": "the tokenizer and the config are those of `model`",
    "do_train": "`rollwright train` trains",
    "do_sample": "training always samples, and `eval_temperature` of 0 is greedy",
    "eval_on_start val_before_train": "a run evaluates before its first step and after its last",
    "per_device_eval_batch_size val_batch_size eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
    "batch_eval_metrics prediction_loss_only include_for_metrics validation_shuffle": (
        "evaluation plays episodes as training does, and scores them by their rewards"
    ),
    "remove_unused_columns label_names length_column_name return_raw_* return_full_prompt return_multi_modal_inputs": (
        "agents and rewards get every column"
    ),
    "image_key image_patch_size": "images are read from a column named images or image, and laid out by the model",
    "dataloader_* dataset_streaming use_shm": "the data is read once at the start, and no example is dropped",
    "ignore_data_skip enable_jit_checkpoint esi_redundant_time": "every episode is journalled, so a stop loses none",
    "save_only_model save_on_each_node checkpoint.* save_contents load_contents async_save del_local_ckpt_after_load": (
        "a checkpoint holds all that a resume needs, and `rollwright export` gives the model alone"
    ),
    "logging_* log_level* log_on_each_node disable_tqdm include_num_input_tokens_seen skip_memory_metrics "
    "calculate_entropy disable_log_stats": "the metrics of every step are kept",
    "log_completions log_multimodal log_unique_prompts num_completions_to_print log_val_generations rollout_data_dir "
    "validation_data_dir trace.* token2text": "every episode is kept, for `rollwright view` and `rollwright export`",
    "debug": "`rollwright check` plays a few episodes, and with --debug it does so in your own process",
    "disable_dropout lora_dropout": "dropout is always off, so that the learner computes what was sampled from",
    "lora_task_type": "the model is always a causal language model",
    "pad_to_multiple_of use_remove_padding use_prefix_grouper balance_batch": (
        "the learner packs a step's tokens into a tree, in which a shared prefix is computed once"
    ),
    "average_tokens_across_devices": "the loss is always divided once, over the whole update",
    "use_liger* liger_kernel_config use_fused_kernels fused_kernel_options.* entropy_from_logits_with_chunking "
    "entropy_checkpointing": "log-probabilities are always computed in chunks, and `compile` fuses the rest",
    "attn_implementation torch_compile_backend torch_compile_mode activation_checkpointing_kwargs "
    "gradient_checkpointing_kwargs torch_empty_cache_steps": "the learner chooses that for the model and the device",
    "model_dtype fsdp_config.model_dtype tf32": "trained weights are always fp32, and `precision` sets the arithmetic",
    "use_cache cache_implementation enable_prefix_caching use_transformers_* transformers_continuous_batching_config": (
        "every sampler batches continuously and caches prefixes. `cache_tokens` sizes the built-in one's cache"
    ),
    "calculate_log_probs logprobs_mode skip_tokenizer_init tokenization_sanity_check_mode": (
        "the sampled ids and their log-probabilities are always recorded, and trained on as they are"
    ),
    "rollout.mode launch_reward_fn_async use_reward_loop": "each episode runs by itself, and `max_lag` bounds the lag",
    "ref.* log_prob_*": "the learner computes the reference's log-probabilities itself, if `kl` is set",
    "ddp_* local_rank ignore_bias_buffers nccl_timeout ray_wait_register_center_timeout vllm_group_port "
    "vllm_server_timeout ds3_gather_for_generation load_format layered_summon multi_stage_wake_up checkpoint_engine.* "
    "update_weights_bucket_megabytes transfer_queue.* use_legacy_worker_impl": (
        "the run starts its own workers, and sends them the weights"
    ),
}

# Each completes "Rollwright has no ...".
_OWN = ". It could be a component of your own: see docs/algorithms.md"
_LACKING = {
    "repetition_penalty ignore_eos": "such change to the sampled distribution",
    "model_init_kwargs model_revision override_config override_config.* external_lib": (
        "options for loading. Save the model as you want it, and give that folder as `model`"
    ),
    "quantization_config quantization quantization_config_file load_in_4bit load_in_8bit bnb_* use_bnb_*": (
        "quantised training or sampling. `lora` and `pools.NAME.offload` save memory"
    ),
    "use_dora use_rslora lora_modules_to_save modules_to_save lora_target_parameters optim_target_modules": (
        "such variant. `lora` has a rank, an alpha and targets"
    ),
    "lr_scheduler_kwargs min_lr_ratio num_cycles": "options for the schedule: `lr_decay` falls towards 0, once",
    "cast_lm_head_to_fp32": 'separate type for the head. `precision = "fp16"` also rounds less than bf16',
    "router_aux_loss_coef router_replay.* enable_rollout_routing_replay": "loss or replay for experts' routing",
    "mtp mtp.* speculative_* num_speculative_tokens": "multi-token prediction or speculative decoding",
    "parallelism_config megatron.* ulysses_sequence_parallel_size fsdp_config.ulysses_sequence_parallel_size "
    "pipeline_model_parallel_size expert_parallel_size": "such parallelism. A learner pool shards with FSDP",
    "param_offload fsdp_config.param_offload enable_activation_offload tiled_mlp.*": (
        "such setting. `micro_batch_tokens`, `activation_checkpointing` and `pools.NAME.offload` save memory"
    ),
    "full_determinism fsdp_config.full_determinism": "switch for deterministic kernels. `seed` fixes the draws",
    "shuffle shuffle_dataset": "switch for the order: `seed` shuffles the examples, and `selection` can pick them",
    "filter_overlong_prompts* truncation": "filter or cut for long prompts: they are refused. Filter the data",
    "video_key": "video",
    "label_smoothing_factor neftune_noise_alpha": "such regulariser",
    "sync_ref_model ref_model_*": "reference that follows the policy: `kl` is to the initial weights",
    "use_kl_in_reward kl_penalty kl_ctrl.* target_kl horizon": "KL in the reward. `kl` is a fixed term in the loss",
    "kl_loss_type use_bias_correction_kl": "choice of estimator: `kl` is low_var_kl, without TRL's bias correction",
    "use_adaptive_entropy entropy_coef_* entropy_target": "adaptive entropy. `entropy_bonus` is fixed",
    "sapo_* vespo_* tau_pos tau_neg clip_cov_* kl_cov_ratio ppo_kl_coef": f"such loss{_OWN}",
    "mask_truncated_completions top_entropy_quantile off_policy_mask_threshold": f"such mask{_OWN}",
    "use_pf_ppo pf_ppo.*": f"PF-PPO{_OWN}",
    "calculate_sum_pi_squared sum_pi_squared_checkpointing": "optimal token baseline",
    "restore_callback_states_from_checkpoint": "saved state for `callbacks`, which can read the run's metrics",
    "push_to_hub hub_* log_completions_hub_repo default_hdfs_dir": "upload. Upload what `rollwright export` writes",
    "trackio_* prometheus.*": "such tracker. `trackers` has TensorBoard and W&B",
    "global_profiler.* profiler.* critic.profiler.*": "profiler. `rollwright view` shows where a step's time goes",
    "skip_rollout skip_dump_dir": "mode that trains on saved rollouts again",
}

Kind = Literal["ours", "unneeded", "lacking"]


class ForeignAnswer(NamedTuple):
    kind: Kind
    text: str


_TABLES: tuple[tuple[Kind, str, dict[str, str]], ...] = (
    ("ours", "Here that is", _OURS),
    ("unneeded", "It is not needed:", _UNNEEDED),
    ("lacking", "Rollwright has no", _LACKING),
)
ANSWERS = {
    name: ForeignAnswer(kind, f"{opening} {text}.")
    for kind, opening, table in _TABLES
    for names, text in table.items()
    for name in names.split()
}
_PATTERNS = sorted((name for name in ANSWERS if "*" in name), key=len, reverse=True)


def foreign_answer(key: str) -> ForeignAnswer | None:
    """For the longest end of a dotted key that has one, so that `critic.optim.lr` is not taken for `lr`."""
    parts = key.lstrip("+~-").split(".")
    for start in range(len(parts)):
        end = ".".join(parts[start:])
        if end in ANSWERS:
            return ANSWERS[end]
        for pattern in _PATTERNS:
            if fnmatchcase(end, pattern):
                return ANSWERS[pattern]
    return None


def is_verl_key(key: str) -> bool:
    return key.lstrip("+~").partition(".")[0] in VERL_SECTIONS


def dotted_keys(key: str, value: object) -> Iterator[str]:
    """The keys in one of verl's nested tables. Any other key stands for itself."""
    if isinstance(value, Mapping) and value and is_verl_key(key):
        for inner, item in value.items():
            yield from dotted_keys(f"{key}.{inner}", item)
    else:
        yield key
