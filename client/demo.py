"""`onecard demo`: the example job through a server of its own, and the model's replies before and after."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onecard.client import wording
from onecard.client.api import Client
from onecard.client.credentials import local_credentials
from onecard.client.errors import ClientError
from onecard.client.follow import watch
from onecard.client.launch import server_extra
from onecard.client.screen import Screen
from onecard.client.sending import submit_file

JOB = Path(str(files("onecard.examples") / "help_desk/job.yaml"))
UNSEEN_PROMPTS = [
    "My toaster is on fire.",
    "My guitar will not stay in tune.",
    "The lamp arrived in pieces.",
    "My oven makes a strange noise.",
    "I cannot open my umbrella.",
    "My clock stopped working today.",
]


@server_extra()
def run_demo(screen: Screen) -> None:
    with TemporaryDirectory(prefix="onecard-demo-") as home, _server(Path(home)) as client:
        job = watch(client, submit_file(client, JOB, screen)["id"], screen)
        if job["status"] != "succeeded" or job["folder"] is None:
            raise ClientError(wording.ending(job))
        tuned, merged = (Path(job["folder"], path) for path in ("1-sft/adapter", "4-merge/model"))
        replies = {label: _replies(model, tokenizer_folder=merged) for label, model in _models(tuned, merged)}
    for index, prompt in enumerate(UNSEEN_PROMPTS):
        screen.say(f"\n{prompt}", "bold")
        for label, texts in replies.items():
            screen.say(f"  {label + ':':<11}{' '.join(texts[index].split())}")


@contextmanager
def _server(home: Path) -> Iterator[Client]:
    with subprocess.Popen([sys.executable, "-m", "onecard.client", "serve", "--port=0", f"--home={home}"]) as server:
        try:
            while (credentials := local_credentials(home)) is None:
                if server.poll() is not None:
                    raise ClientError("The demo's server did not start.")
                time.sleep(0.1)
            with Client(credentials) as client:
                yield client
        finally:
            server.terminate()


def _models(adapter: Path, merged: Path) -> Iterator[tuple[str, Any]]:
    """With stock transformers and peft, as anyone would use the artifacts. The job has fetched all that they need."""
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    config, load = peft.PeftConfig.from_pretrained(str(adapter)), transformers.AutoModelForCausalLM.from_pretrained
    base = load(str(config.base_model_name_or_path), revision=config.revision, local_files_only=True)
    yield "before", base
    yield "after SFT", peft.PeftModel.from_pretrained(base, adapter)
    yield "after PPO", load(merged)


def _replies(model: Any, tokenizer_folder: Path) -> list[str]:
    import transformers

    transformers.set_seed(0)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    conversations = [[{"role": "user", "content": prompt}] for prompt in UNSEEN_PROMPTS]
    batch = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    out = model.generate(**batch, max_new_tokens=24, do_sample=True, top_k=50, pad_token_id=tokenizer.pad_token_id)
    return list(tokenizer.batch_decode(out[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))
