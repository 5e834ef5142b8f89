import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.secrets import Secrets
from distrl.compiler.importers.verl.settings import Settings
from distrl.compiler.importers.verl.shell import find_launch
from distrl.compiler.importers.verl.shell_words import known_part

RUN = "python3 -m verl.trainer.main_ppo"
SCRIPTS = {
    "quotes": rf"""
        a='x  y'; b="$a" # comment
        {RUN} k="['$b', \"q\"]" l=['u','v'] \
            m=a\ b#c $b "" n='$a'\
            o="${{a}}z" 2>&1 > /dev/null | cat""",
    "defaults": rf"""
        export a=${{ABSENT:-"${{GIVEN}}/x"}} empty=
        : ${{late:=5}}
        {RUN} $a ${{empty:-1}} ${{empty-2}} ${{a:+3}}${{ABSENT:+4}} $late ${{1:-9}} ${{3:-9}} "${{@:2}}" $#""",
    "arithmetic": f"""
        a=$((1024 * 2)); b=$(( (a + $a) / 3 - 2 ** 3 % 5 ))
        if (( b > a )); then c=more; else c=less; fi
        {RUN} $a $b $c $((-7 / 2))""",
    "arrays": rf"""
        data=(
          a=1  # comment
          "b=2 3"
        )
        data+=(c=4); text="d=5 \
          e=6"; text+=" f=7"
        {RUN} "${{data[@]}}" ${{data[1]}} ${{#data[@]}} $text ${{text//=/:}} "$@" """,
    "patterns": f"""p=org/models/a.b.c\n{RUN} ${{p##*/}} ${{p#*/}} ${{p%.*}} ${{p%%.*}} ${{p/./_}}""",
    "conditions": f"""
        mode=b
        if [ "$mode" = a ]; then x=1; elif [[ $mode == b* && -z "$ABSENT" ]]; then
          if [ 2 -gt 3 ]; then x=2; else x=3; fi
        else x=4; fi
        [ -n "$mode" ] && y=1 || y=2
        [ -f /absent ] && y=3
        case $mode in a) z=1 ;; c|b) z=2 ;; *) z=3 ;; esac
        (x=9)
        x=8 true
        {RUN} $x $y $z""",
    "functions and other text": f"""
        cat > /dev/null <<'END'
it's $( not shell
END
        unused() {{ a=2; }}
        function launch {{ NAME=1 {RUN} $a "$@"; }}
        for i in 1 2; do echo $i > /dev/null; done
        a=1; here="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"
        source $here/more.sh
        launch $here $(basename a/b) `echo c` $sourced""",
}


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the reference")
@pytest.mark.parametrize("name", SCRIPTS)
def test_arguments_are_those_that_bash_passes(tmp_path, name):
    script, python = tmp_path / "run.sh", tmp_path / "python3"
    script.write_text(SCRIPTS[name])
    (tmp_path / "more.sh").write_text("sourced=yes")
    python.write_text('#!/bin/sh\nshift 2; printf "%s\\n" "$@" > "$0.arguments"')
    python.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "GIVEN": "given"}
    subprocess.run(["bash", script, "first", "two words"], env=environment, check=True)
    launch = find_launch(SCRIPTS[name], script, ["first", "two words"], environment)
    assert list(map(known_part, launch.arguments)) == (tmp_path / "python3.arguments").read_text().splitlines()


def read(text):
    launch = find_launch(text, Path("run.sh"), [], {})
    return Settings(launch.arguments, launch.folder, Secrets(launch.variables))


def test_nothing_is_run(tmp_path):
    read(f"touch {tmp_path}/a; x=$(touch {tmp_path}/b); echo > {tmp_path}/c; {RUN} k=`touch {tmp_path}/d`")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("n=$(nvidia-smi -L | wc -l)", "the output of nvidia-smi"),
        ("n=1\nif grep -q a b; then n=2; fi", r"\$n, set by a loop or condition near line 2"),
        ("for n in 1 2; do :; done", "set by a loop"),
        ("MY_N=$(nproc); n=$((MY_N * 2))", r"MY_N \* 2"),
    ],
)
def test_a_value_that_only_running_could_tell_is_never_guessed(before, cause):
    with pytest.raises(RecipeError, match=f"trainer.nnodes depends on .*{cause}"):
        read(f"{before}\n{RUN} trainer.nnodes=$n").count("trainer.nnodes", 1, "")


def test_slurms_header_gives_the_nodes_and_an_unset_variable_is_reported():
    found = read(f"#SBATCH --nodes=4\n{RUN} a=$SLURM_JOB_NUM_NODES b=$GPUS c=${{a}}x +d='${{a}}'")
    assert (found.value("a"), found.value("b", 8), found.value("d")) == (4, 8, 4)
    assert found.notes == ["$GPUS is not set, so b is taken as 8."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "no command such as"),
        (f"{RUN}\n{RUN}", "more than once, on lines 1 and 2"),
        (f'\n{RUN} a="1', 'line 2: " is never closed'),
        (f"if true; then {RUN}", "`fi` is missing"),
        (f"{RUN} a=1 \\ \n b=2", "must have nothing after it"),
        (f"{RUN} a=1 stray", "not a Hydra override"),
        ("f() { f; }; f", "nests too deeply"),
        ("a=x\n" + "a=$a$a\n" * 40, "grows past"),
        ("a=(x)\n" + 'a=("${a[@]}" "${a[@]}")\n' * 40, "grows past"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused_with_the_cause(text, message):
    with pytest.raises(RecipeError, match=message):
        read(text)


PIECES = [
    *"\n ;&|(){}[]<>\"'`\\$#=a1@",
    "if ",
    "then ",
    "fi",
    "case ",
    " in ",
    "esac",
    "for ",
    "do ",
    "done",
    "${a",
    ":-",
    RUN,
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_no_text_raises_anything_but_a_recipe_error(pieces):
    with suppress(RecipeError):
        assert isinstance(read("".join(pieces)).given, dict)
