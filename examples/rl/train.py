"""An ordinary GRPO job with TRL, which teaches a tiny model to write digits."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def share_of_digits(completions, **others):
    return [sum(letter in "0123456789" for letter in text) / max(len(text), 1) for text in completions]


def make_trainer(model, url, output, steps):
    config = GRPOConfig(
        output_dir=str(output),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=6,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        generation_kwargs={"seed": 1},
        model_init_kwargs={"dtype": "float32"},
        seed=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_list([{"prompt": f"Count from {number}: "} for number in range(64)])
    return GRPOTrainer(str(model), share_of_digits, config, prompts)
