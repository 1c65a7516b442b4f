"""Write docs/reference/ from the code: the commands' help, the docstrings and the registries.

`make docs` runs this, and a test fails if a page differs from what it would write.
"""

import dataclasses
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4llm.audit import checks as audit_checks
from rl4llm.cli.main import COMMANDS, command_line
from rl4llm.diagnose import checks as run_checks
from rl4llm.diagnose import columns
from rl4llm.diagnose.readers import readers
from rl4llm.estimators import aggregations, catalogue, control, inputs, kl, ratios
from rl4llm.losses import target
from rl4llm.methods.catalogue import METHODS
from rl4llm.plumbing.spelling import defaults
from rl4llm.report.result import Result
from rl4llm.tasks.catalogue import TASKS

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Written by scripts/reference.py. Change the code, then run `make docs`. -->"
# The engine's own classes have many more members, which are not public.
_ONLY = {
    "Estimator": "name beta",
    "Policy": "params logits logprobs probs with_params",
    "Task": (
        "name n_prompts prompt_weights reference ref_logits language gold responses policy shifted "
        "holding_out"
    ),
}
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises|Yields|Examples?):$")


def prose(text: str) -> str:
    """A docstring's words as Markdown: only `code` is markup in them."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if index % 2 else re.sub(r"[*<\[]|(?<!\w)_|_(?!\w)", r"\\\g<0>", part)
        for index, part in enumerate(parts)
    )


def described(thing: Any) -> str:
    """A Google-style docstring as Markdown, with a list item for each argument or attribute."""
    lines, section = [], None
    for line in inspect.cleandoc(thing if isinstance(thing, str) else thing.__doc__ or "").splitlines():
        if heading := _SECTION.match(line):
            section = heading[1]
            lines += [f"{'Arguments' if section == 'Args' else section}:", ""]
            continue
        section = section if line.startswith(" ") or not line else None
        item = re.match(r"    (\*{0,2}\w[\w, *]*): ?(.*)", line)
        if section in ("Args", "Attributes", "Raises") and item:
            names = ", ".join(f"`{name.strip()}`" for name in item[1].split(","))
            lines.append(f"- {names}: {prose(item[2])}")
        elif section in ("Args", "Attributes", "Raises"):
            lines.append(f"  {prose(line.strip())}".rstrip())
        elif section in ("Returns", "Yields"):
            lines.append(prose(line.strip()))
        else:
            lines.append(line if line.startswith("    ") else prose(line))
    return "\n".join(lines)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column holds names."""
    cells = [[f"`{name}`", *(prose(" ".join(cell.split())) for cell in rest)] for name, *rest in rows]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def call_of(name: str, function: Any) -> str:
    """The name with its parameters and their plain defaults."""
    parts = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(re.match(r"\*(?!\*)", part) for part in parts):
            parts.append("*")
        shown = repr(each.default) if isinstance(each.default, str | int | float | tuple | None) else "..."
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts.append(stars + each.name + (f"={shown}" if each.default is not each.empty else ""))
    return f"{name}({', '.join(part for part in parts if part != 'self')})"


def spelled(name: str, options: Mapping[str, Any]) -> str:
    options = {key: value for key, value in options.items() if value is not inspect.Parameter.empty}
    return f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})" if options else name


def public_modules() -> list[Any]:
    """Those that declare `__all__`."""
    source = ROOT / "src"
    names = sorted(
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for path in source.rglob("*.py")
        if re.search(r"^(.*, )?__all__ = ", path.read_text(encoding="utf-8"), re.M)
    )
    return [importlib.import_module(name) for name in names]


def public_objects() -> Iterator[tuple[Any, str, Any]]:
    return ((module, name, getattr(module, name)) for module in public_modules() for name in module.__all__)


def members(kind: type) -> Iterator[str]:
    """A class's own methods and properties that have a docstring."""
    for name, member in vars(kind).items():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or member
        public = name in _ONLY[kind.__name__].split() if kind.__name__ in _ONLY else not name.startswith("_")
        if public and inspect.isfunction(function) and function.__doc__:
            yield f"**`.{call_of(name, function) if function is member else name}`** {described(function)}"


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "The exit status is 1 if a check or a cell failed, 2 on bad input, 130 on Ctrl-C, and otherwise 0."
    for name in (name for group in COMMANDS.values() for name in group):
        text = command_line(name)[name].generate_docs(heading_level=2)
        text = re.sub(r"```console\n.*?```\n\n", "", text, flags=re.S)
        yield re.sub(r", --no-[\w-]+`", "`", text).replace(f"## {name}", f"## rl4llm {name}", 1).strip()


def api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "The names on this page and their arguments stay compatible in later releases. Anything else is "
        "internal. [Results](results.md) has what the functions return. A policy argument is a `Policy`, "
        "an array of logits of shape (prompt, state, token), or `None` for the reference. An estimator "
        "argument is a [spelling](estimators.md) such as `gae(lam=0.9)`, a NumPy function, a torch loss or "
        "an `Estimator`."
    )
    homes: dict[int, str] = {}
    last = None
    for module, name, thing in public_objects():
        if module is not last:
            yield f"## `{module.__name__}`"
            yield described(last := module)
        yield f"### `{name}`"
        if inspect.ismodule(thing):
            yield f"The module `{thing.__name__}`, below."
        elif (home := homes.setdefault(id(thing), module.__name__)) != module.__name__:
            yield f"The same as `{home}.{name}`."
        elif inspect.isclass(thing) and issubclass(thing, Result):
            yield f"See [results](results.md#{name.lower()})."
        elif inspect.isclass(thing):
            yield described(thing)
            if name in _ONLY:
                yield f"Of its members, these are public: `{_ONLY[name].replace(' ', '`, `')}`."
            if inspect.isfunction(thing.__init__) and thing.__init__.__doc__:
                yield from (f"`{call_of(name, thing)}`", described(thing.__init__))
            yield from members(thing)
        elif callable(thing):
            yield from (f"`{call_of(name, thing)}`", described(thing))
        else:
            yield ", ".join(f"`{each}`" for each in thing) + "."


def _parts(kind: type) -> Iterator[type]:
    """Our classes, but for the engine's, that this one's fields or docstring name."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    types = " ".join(str(field.type) for field in fields if not field.name.startswith("_"))
    names = vars(sys.modules[kind.__module__])
    for word in [*re.findall(r"`(\w+)`", kind.__doc__ or ""), *re.findall(r"\w+", types)]:
        if inspect.isclass(part := names.get(word)) and re.match(r"rl4llm\.(?!core)", part.__module__):
            yield part


def results() -> Iterator[str]:
    yield "# Results and their JSON keys"
    yield (
        "Every result prints itself and shows itself in a notebook. Its JSON starts with `format`, the "
        "version of its keys, and a figure that is undefined is null. A CSV file joins nested keys with an "
        "underscore. All results have these methods:"
    )
    yield from (text for text in members(Result) if not text.startswith("**`.write_"))
    public = [thing for *_, thing in public_objects() if inspect.isclass(thing)]
    returned = [
        vars(sys.modules[inspect.unwrap(thing).__module__]).get(getattr(hint, "__name__", str(hint)))
        for *_, thing in public_objects()
        if inspect.isfunction(thing) and (hint := thing.__annotations__.get("return"))
    ]
    seen = {kind for kind in public if not issubclass(kind, Result)}  # These stand on the API page.

    def entries(kind: type, level: int) -> Iterator[str]:
        if kind in seen or (level > 2 and "Attributes:" not in (kind.__doc__ or "")):
            return
        seen.add(kind)
        yield from (f"{'#' * level} {kind.__name__}", described(kind), *members(kind))
        for part in _parts(kind):
            yield from entries(part, 3)

    for kind in (each for each in [*returned, *public] if inspect.isclass(each)):
        if issubclass(kind, Result):
            yield from entries(kind, 2)
    yield "## Other values that functions return"
    for kind in (
        each for each in returned if inspect.isclass(each) and each.__module__.startswith("rl4llm.")
    ):
        yield from entries(kind, 3)


def _other_names(aliases: Mapping[str, str]) -> Mapping[str, str]:
    names = defaultdict(list)
    for alias, name in aliases.items():
        names[name].append(f"`{alias}`")
    return defaultdict(str, {name: f"Also called {', '.join(others)}." for name, others in names.items()})


def estimators() -> Iterator[str]:
    yield "# Estimators"
    yield (
        "An estimator is spelled as a name with options, as in `grpo(ddof=0, ratio=clip(high=0.28))`. Any "
        "of them also takes the options of [`rl4llm.estimator`](api.md#estimator). A formula gives each "
        "token's weight on policy. r̄ and σ are the group's mean reward and deviation, G its size, len the "
        "response's length, L the limit, s a score ∇ log π, and R_t the rewards from token t on."
    )
    others, family = _other_names(catalogue.ALIASES), None
    for name, entry in catalogue.CATALOGUE.items():
        if entry.family != family:
            yield f"## {prose(family := entry.family).rstrip('.')}"
        yield f"### {name}"
        source = f"Source: {entry.source}." if entry.source else ""
        yield " ".join(
            filter(None, [f"`{spelled(name, entry.options)}`: {prose(entry.formula)}.", prose(source)])
        )
        yield " ".join(filter(None, [prose(" ".join(entry.notes.split())), others[name]]))
    yield "## Ratio rules"
    yield "`--ratio` and `--correction` take these. Each gives the factor on a token's advantage at ratio ρ."
    others = _other_names(ratios.ALIASES)
    for name, rule in ratios.RATIOS.items():
        yield f"### ratio={name}"
        yield f"`{spelled(name, defaults(rule.build))}`: {prose(rule.formula)}. {others[name]}".strip()
        yield described(rule.build) if inspect.isclass(rule.build) else ""
    yield from ("## KL terms", described(kl))
    others = _other_names(kl.ALIASES)
    rows = [(name, f"{kind.about}. {others[name]}", kind.follows) for name, kind in kl.KINDS.items()]
    yield table(("`--kl`", "Term", "Its gradient is that of"), rows)
    yield "## Aggregations"
    others = _other_names(aggregations.ALIASES)
    rows = [(name, f"{each.about}. {others[name]}") for name, each in aggregations.AGGREGATIONS.items()]
    yield table(("`aggregation=`", "A token's share of the loss"), rows)
    yield from ("## Controls", described(control))
    for name, each in control.CONTROLS.items():
        yield f"### control={name}"
        yield f"`{spelled(name, defaults(each.build))}`: {prose(each.about)}."
        yield described(each.build if inspect.isclass(each.build) else control.Table)
    yield "## What a NumPy advantage may name"
    yield table(
        ("Parameter", "Shape", "Holds"), [(name, *about) for name, about in inputs.INPUTS_ABOUT.items()]
    )


def tasks() -> Iterator[str]:
    yield "# Tasks and training methods"
    yield from ("## Tasks", "`--task` takes these. [`make_task`](api.md#make_task) has their options.")
    yield table(("Task", "About"), [(name, each.about) for name, each in TASKS.items()])
    yield from ("## Training methods", "`rl4llm train` takes these, as well as every estimator.")
    for name, each in METHODS.items():
        yield f"### {name}"
        source = f" Source: {each.source}." if each.source else ""
        yield f"`{spelled(name, defaults(each.build))}`: {prose(each.about + '.' + source)}"
        yield described(each.build) if inspect.isfunction(each.build) else ""


def checks() -> Iterator[str]:
    yield "# The audit's checks"
    yield "`--accept` takes a check's id, or its family: the part before the dot."
    rows = [(name, each.right) for name, each in audit_checks.CHECKS.items()]
    yield table(("Check", "A right loss"), rows)
    yield "## Inputs that a verdict can assume away"
    yield "`--has WORD` says that one occurs, `--never WORD` that it does not, and `--strict` that all do."
    yield table(("Word", "The assumption"), target.INPUTS.items())


def findings() -> Iterator[str]:
    yield from ("# What diagnose finds and reads", "## Findings")
    for each in sorted(run_checks.CHECKS.values(), key=lambda each: each.order):
        yield from (f"### {each.id}", described(each.description))
        yield f"Likely causes: {prose('; '.join(cause.rstrip('.') for cause in each.causes))}."
        yield f"What to try: {prose(each.advice)}"
    yield "## Formats"
    for reader in readers():
        yield from (f"### {reader.name}", described(sys.modules[reader.recognises.__module__]))
    yield from ("## Columns", f"`--column ROLE=NAME` takes these roles: `{'`, `'.join(columns.ROLES)}`.")
    rows = [(figure, f"`{'`, `'.join(names)}`") for figure, names in columns.NAMES.items()]
    yield table(("Figure", "The trainers' names for it; of two in one log, the earlier is used"), rows)


PAGES = {
    f"{page.__name__}.md": page for page in (commands, api, results, estimators, tasks, checks, findings)
}


def text_of(name: str) -> str:
    return "\n\n".join(filter(None, [NOTICE, *PAGES[name]()])) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for each in PAGES:
        (FOLDER / each).write_text(text_of(each), encoding="utf-8")
