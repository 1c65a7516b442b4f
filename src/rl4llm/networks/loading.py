"""Finding a model, its tokenizer and its parameters. Code from a model's repository runs only on request."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from rl4llm.errors import UsageError, unknown
from rl4llm.networks import missing
from rl4llm.plumbing.progress import working
from rl4llm.usercode.loading import describe

PRECISIONS = ("float32", "float64", "bfloat16", "float16")
_ADAPTER = "adapter_config.json"


def source_of(given: Any) -> str | None:
    """The name or folder, if that is what was given and not an object."""
    return os.path.expanduser(given) if isinstance(given, str | os.PathLike) else None


def name_of(model: Any) -> str:
    return source_of(model) or getattr(model, "name_or_path", "") or type(model).__name__


@contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    """Quietly, with any failure as one line."""
    logging = transformers.utils.logging
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with working(f"loading {source}"):
            yield
    except ModuleNotFoundError as error:
        raise missing(error.name) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            fix = "it needs code from its repository. Read that code, then add --trust-remote-code"
        elif Path(source).is_dir():
            fix = f"{describe(error)[:160]}. Give a folder that save_pretrained wrote for the {what}"
        elif isinstance(error, OSError) or "Repo id" in str(error):
            fix = (
                "there is no such folder, and the Hugging Face Hub gave nothing by that name. Check the "
                "name and the connection, and log in if the model is gated"
            )
        else:
            fix = f"{describe(error)[:160]}. Give a causal language model"
        raise UsageError(f"cannot load the {what} {source!r}: {fix}") from error
    finally:
        if bars:
            logging.enable_progress_bar()


def _adapted(source: str) -> str | None:
    """The base model's name, if this is a PEFT adapter."""
    if not transformers.utils.find_adapter_config_file(source):
        return None
    import peft

    return peft.PeftConfig.from_pretrained(source).base_model_name_or_path


def device_named(name: Any) -> torch.device:
    """The device, once it is known to work. None is a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise UsageError(
            f"cannot use the device {name!r} ({describe(error)[:120]}): give cpu, or a GPU that is here, "
            "such as cuda:0"
        ) from error
    return device


def model_of(
    given: Any, dtype: str | None, device: Any, trusted: bool, lora: Mapping[str, Any] | None = None
) -> Any:
    """An object as it is. A name or a folder is loaded, by default in float32, and gets any fresh LoRA."""
    if (source := source_of(given)) is None:
        for name, value in (("dtype", dtype), ("device", device), ("lora", lora)):
            if value is not None:
                raise UsageError(
                    f"{name} is for a model that is loaded by name: leave it out, and change your own first"
                )
        return given
    place = device_named(device)
    if dtype not in (None, *PRECISIONS):
        raise unknown("dtype", str(dtype), PRECISIONS)
    with _loading("model", source):
        base = _adapted(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base or source, dtype=getattr(torch, dtype or "float32"), trust_remote_code=trusted
        )
        if base:
            import peft

            model = peft.PeftModel.from_pretrained(model, source, is_trainable=True)
    return (model if lora is None else _with_lora(model, lora)).to(place)


def _with_lora(model: Any, options: Mapping[str, Any]) -> Any:
    """The adapter starts from the same numbers every time, so that a pool can be resumed."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise missing(error.name) from error
    if isinstance(model, peft.PeftModel):
        raise UsageError("this model already has an adapter: leave out the LoRA options")
    try:
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            return peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", **options}))
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot add LoRA ({describe(error)[:200]}): check its options") from error


def load_tokenizer(tokenizer: Any, model: Any, trusted: bool) -> Any:
    """The one given, or else the model's own."""
    if tokenizer is not None and source_of(tokenizer) is None:
        return tokenizer
    source = source_of(tokenizer) or source_of(model) or getattr(model, "name_or_path", "")
    if not source:
        raise UsageError(
            "this model has no name to find its tokenizer by: pass tokenizer=, or give ids for text"
        )
    with _loading("model" if tokenizer is None and source_of(model) else "tokenizer", source):
        if not _has_tokenizer(source):
            source = _adapted(source) or source
        found = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trusted)
    # With no files to read, transformers makes a tokenizer of special tokens alone.
    if len(found) <= len(found.all_special_ids):
        raise UsageError(f"{source!r} holds no tokenizer: name one with --tokenizer")
    return found


def _has_tokenizer(source: str) -> bool:
    return bool(transformers.models.auto.tokenization_auto.get_tokenizer_config(source))


def check_model(model: Any, ids: list[int]) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise UsageError(
            f"a {type(model).__name__} is not a Hugging Face model: give one, its name or its folder"
        )
    if model.get_output_embeddings() is None:
        raise UsageError(f"{type(model).__name__} has no head for tokens: load it with AutoModelForCausalLM")
    size = len(model.get_input_embeddings().weight)
    if max(ids) >= size:
        raise UsageError(f"the model has no token {max(ids)}: its ids run to {size - 1}. Check the tokenizer")


def chosen_parameters(model: Any, pattern: str | re.Pattern[str] | None) -> list[str]:
    """Each parameter once, by its first name. A tied one is chosen by any of its names."""
    every = [each for each in model.named_parameters(remove_duplicate=False) if each[1].is_floating_point()]
    if pattern is None:
        picked = {id(value) for _, value in every if value.requires_grad}
        if not picked:
            raise UsageError("none of the model's parameters is trainable: choose some with --parameters")
    else:
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise UsageError(f"--parameters {pattern!r} is not a regular expression: {error}") from None
        picked = {id(value) for name, value in every if search(name)}
        if not picked:
            examples = " and ".join(dict.fromkeys(every[len(every) * part // 3][0] for part in (1, 2)))
            raise UsageError(f"--parameters {pattern!r} matches no parameter: names look like {examples}")
    return [name for name, value in model.named_parameters() if id(value) in picked]
