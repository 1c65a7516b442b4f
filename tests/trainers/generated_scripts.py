"""Seeded shell scripts that end by starting the trainer, to be read by the reader and run by bash."""

import random

START = "python3 -m verl.trainer.main_ppo"
TEXTS, NUMBERS, ARRAYS = ("a", "b", "high"), ("n", "m"), ("A", "B")
LITERALS = [
    "0.28",
    "0.5",
    "gpu",
    "npu",
    "x/y.z",
    "'p q'",
    '"r  s"',
    "''",
    "k\\ l",
    "'$a'",
    "ab-ab",
    "$'t\\tu'",
]


class Writer:
    """With `probes`, some tests ask `$(probe N)`, whose answer only a run would tell."""

    def __init__(self, seed, probes=0):
        self.random, self.probes = random.Random(seed), probes
        self.functions, self.in_function, self.loops, self.counters = [], False, 0, 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def some(self, make, most=3, least=0, between=" "):
        return between.join(make() for _ in range(self.random.randint(least, most)))

    def number(self, depth=2):
        if not depth or self.random.random() < 0.3:
            return self.pick("0", "1", "2", "7", "010", "n", "m", "$n", "${#A[@]}", "$#", "${#a}")
        left, right = self.number(depth - 1), self.number(depth - 1)
        sign = self.pick(*"+-*<>&|^", "==", "!=", "&&", "||", "<=")
        forms = [f"{left} {sign} {right}"] * 4 + [
            f"({left}) / 3",
            f"({left}) % 5",
            f"-({left})",
            f"!({left})",
        ]
        return self.pick(*forms, f"({left} ? {right} : 4)", f"({left}) ** 2", "(m++)", f"(n -= {left})")

    def expansion(self, depth=1):
        name, array = self.pick(*TEXTS, *TEXTS, *NUMBERS, "1", "2", "never"), self.pick(*ARRAYS)
        other = self.word(depth - 1) if depth else "w"
        other = "v" if "'" in other or "\\" in other or "@" in other else other
        edit = self.pick(
            "%.*", "##*/", "#?", "%%-*", "/ab/c", "//a/_", "/#0/1", "^^", ",", ":1", ":0:2", ": -2"
        )
        return self.pick(
            *[f"${name}", f"${{{name}}}"] * 3,
            f"${{{name}{self.pick(':-', '-', ':+', '+')}{other}}}",
            f"${{{self.pick(*TEXTS)}:={self.pick('0.1', 'z')}}}",
            f"${{{name}{edit}}}",
            f"${{{array}[{self.pick('0', '1', 'n * n % 3')}]}}",
            f"${{{array}[*]}}",
            self.pick("$*", "$#", "${!which}", f"${{#{array}[@]}}"),
            lambda: f"$(({self.number()}))",
        )

    def word(self, depth=1):
        def part():
            return self.pick(
                self.pick(*LITERALS),
                lambda: self.expansion(depth),
                lambda: f'"{self.expansion(depth)}{self.pick("", " ", "/")}"',
            )

        return self.some(part, 2, 1, self.pick("", "", "-", "/"))

    def words(self):
        array = self.pick(*ARRAYS)
        whole = (
            f'"${{{array}[@]}}"',
            f"${{{array}[@]}}",
            '"$@"',
            '"${@:2}"',
            f'"${{{array}[@]:1}}"',
            "c{1..2}",
        )
        return self.some(lambda: self.pick(self.word, self.word, self.pick(*whole, "{d,e}f")))

    def test(self, depth=1):
        name = self.pick(*TEXTS, "1", "never")
        tests = [
            f'[ "${name}" {self.pick("=", "!=")} {self.pick(*LITERALS)} ]',
            f"[[ ${name} == {self.pick('0.*', '?pu', chr(34) + '0.*' + chr(34), '*[a-c]*')} ]]",
            f'[ {self.pick("-z", "-n", "! -z")} "${name}" ]',
            f"[[ -n ${name} && ( $n -gt 2 || ! m -le 1 ) ]]",
            f'test "$n" {self.pick("-lt", "-ge", "-eq")} 3',
            '[ "$n" -gt 0 -a "$m" -lt 5 -o "$n" = 7 ]',
            lambda: f"(({self.number()}))",
            *self.functions,
        ]
        if self.probes:
            probe = self.random.randrange(self.probes)
            tests += [f'[ "$(probe {probe})" = gpu ]', f"succeeds {probe}", "[[ $DEVICE == npu ]]"] * 2
        if depth:
            tests += [
                lambda: f"{self.test(0)} {self.pick('&&', '||')} {self.test(0)}",
                lambda: f"! {self.test(0)}",
            ]
        return self.pick(*tests)

    def statement(self, depth):
        name, count, array = self.pick(*TEXTS), self.pick(*NUMBERS), self.pick(*ARRAYS)
        read = f"{self.pick('', 'IFS=/ ')}read -r {self.pick('a b', name, '-a ' + array)}"
        kinds = [
            *[lambda: f"{name}={self.word()}"] * 3,
            lambda: f"{name}+={self.word()}",
            lambda: f"{self.pick('export', 'declare')} {name}={self.word()}",
            lambda: f"{count}=$((({self.number()}) % 50))",
            lambda: f"(({count} {self.pick('+=', '-=', '=')} ({self.number()}) % 9))",
            f"let {count}++",
            lambda: f"{array}{self.pick('=', '+=')}({self.words()})",
            lambda: f"{array}[{self.pick('0', '1', '4')}]={self.word()}",
            self.pick(f"unset {name}", f"unset '{array}[0]'"),
            self.pick("shift", "shift 2"),
            lambda: f"set -- {self.words()}",
            f"eval '{name}=$n.5'",
            lambda: f'{read} <<< "{self.expansion()}"',
            *[lambda: f"{self.pick('', '', name + '=0.7 ')}{self.pick(*self.functions)} {self.words()}"]
            * (3 * bool(self.functions)),
        ]
        if self.in_function:
            kinds += [lambda: f"local {name}={self.word()} m=$n", f"local {name}", f"local -a {array}=(l)"]
            kinds += [lambda: f"{self.test()} && return {self.pick(0, 1)}"]
        if self.loops:
            kinds += [lambda: f"{self.test()} && {self.pick('break', 'continue', 'break 2')}"]
        if depth:
            kinds += [lambda: self.compound(depth - 1)] * 9
        return self.pick(*kinds)

    def block(self, depth):
        return self.some(lambda: self.statement(depth), 3, 1, self.pick("\n", "; ", " # note's\n"))

    def body(self, depth, loops):
        outer, self.loops = self.loops, loops
        text, self.loops = self.block(depth), outer
        return text

    def compound(self, depth):
        self.counters += 1
        i, inner = f"i{self.counters}", self.loops + 1

        def block():
            return self.block(depth)

        subject = self.pick("$a", '"$high"', *["$DEVICE"] * self.probes)
        return self.pick(
            lambda: f"if {self.test()}; then\n{block()}\nfi",
            lambda: (
                f"if {self.test()}; then {block()}; elif {self.test()}\nthen {block()}; else {block()}; fi"
            ),
            lambda: f"{self.test()} {self.pick('&&', '||')} {{ {block()}; }}",
            lambda: f"( {self.body(depth, 0)} )",
            lambda: f"{{ {self.body(depth, 0)}; }} | true",
            lambda: f"for b in {self.words()}; do {self.body(depth, inner)}; done",
            lambda: f"for (({i} = 0; {i} < 2; {i}++)); do\n{self.body(depth, inner)}\ndone",
            lambda: f"{i}=0; until [ ${i} -ge 2 ]; do {i}=$(({i} + 1)); {self.body(depth, inner)}; done",
            lambda: (
                f"case {subject} in\n gpu|0.2*) {block()} {self.pick(';;', ';;', ';&', ';;&')}\n"
                f" (npu) {block()};;\n {self.pick('*', '?*b')}) {block()}\nesac"
            ),
        )

    def script(self):
        lines = ["a=gpu b=x/y.z high=0.28 n=3 m=1 which=high", "A=(u 'v w'); B=()"]
        lines += ["DEVICE=$(probe 0)"] * bool(self.probes)
        for name in ("f", "g")[: self.random.randint(0, 2)]:
            self.in_function = True
            lines.append(f"{self.pick(name + '()', 'function ' + name)} {{\n{self.block(1)}\n}}")
            self.functions.append(name)
        self.in_function = False
        lines += [self.statement(2) for _ in range(6)]
        options = [f'o.{name}="${name}"' for name in (*TEXTS, *NUMBERS)] + ['"${A[@]}"', '"${B[@]}"', '"$@"']
        return "\n".join([*lines, " \\\n  ".join([START, *options, self.words()])]) + "\n"
