import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.marks import known_part
from distrl.compiler.importers.verl.settings import Settings
from distrl.compiler.importers.verl.shell.commands import find_launch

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
IDIOMS = {
    "more defaults": r"""A=${A:-1}; : "${B:=b c}"; C=
        RUN a=$A "b=$B" c=${C:-x}${C-y}${A:+z}${D:+w} ${E:-e=1 f="2 3"}""",
    "lists in defaults": r"""H=/h; A=${A:-['x','y']}; B="${B:-['$H/x']}"; C=${C:-[1,2]}; RUN a=$A "b=$B" c=$C""",
    "more arithmetic": r"""P=3; R=5; A=${A:-$(((P + R) * 2))}; B="${B:-$((P<R ? -7/2 : 1))}"; C=${C:-n$((2**P % 5))}
        ((P++)); ((R *= 2)); if (( R % P != 0 && P > 1 )); then D=1; fi; RUN $A $B $C $P $R $D $(( ${P} * $R ))""",
    "more arrays": r"""A=(a=1 "b=2 3" # why
        c=[1,2]); A+=(+d='["x"]'); E=(); A[0]=z; RUN "${A[@]}" "${E[@]}" ${#A[@]} ${E[@]+"${E[@]}"} \
        "${A[@]:1:2}" "${A[*]}" ${A[-1]}""",
    "associative": r"""declare -A L=([s]=1 ["b"]=2); L[x]=3; K=b; RUN ${L[$K]} ${L[s]} ${L[x]} ${L[no]:-4}""",
    "edits": r"""M=/m/Qwen3-8B.v2; S=.v2; N=M
        RUN ${M##*/} ${M%/*} ${M%$S} ${M%"$S"} ${M//\//_} ${M/8B/$S} ${M,,} ${M:3:5} ${#M} ${!N} ${M#/m/}""",
    "case": r"""for x in gpu npu a.b ""; do case "$x" in gpu | tpu) R+=1 ;; n*) R+=2 ;& "a*") R+=3 ;; *.?) R+=4 ;;
        *) R+=5 ;; esac; done; RUN $R""",
    "tests": r"""A=1; B=x; [ "$A" = 2 -a -n "$B" -o -z "$C" ] && R+=a
        [[ $B == x* && ( $A -gt 1 || ! -d /no ) ]] && R+=b
        [ "$B" = "x*" ] || R+=c; [[ $B == "x*" ]] || R+=d
        if [ $A != 1 ]; then R+=e; elif [[ $B =~ ^(x|y)$ ]]; then R+=f
        else R+=g; fi; [ $A = 1 ] && { [ $B = y ] || test $B = x; } && R+=h; RUN $R""",
    "options": r"""set -- --lr 3 x=1 -- y=2; while [[ $# -gt 0 ]]; do case $1 in --lr) L=$2; shift 2; continue ;;
        --) shift; break ;; esac; O+=("$1"); shift; done; for ((i = 0; i < 2; i++)); do O+=($i); done
        for i in {3..4}; do O+=($i); done; RUN $L "${O[@]}" "$@" """,
    "more functions": r"""X=1; f() { local X=$1; if [ $X = 2 ]; then echo two; return 0; fi; echo other; return 1; }
        run() { RUN "$@" $X; }; f 3 >/dev/null || Y=failed; (X=5); run $(f 2) "$(f 3)" $Y `basename /a/b`""",
    "paths": "a=1; b=2; x=$a/c/$b/$a/$b/d; export y=$a/c-$b/$a; Z=(k=$a/c/$b/d)\nRUN $x $y $Z k=$a/c-$b/r.$a/$1",
    "probe": r"""D=${D:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}; RUN $D""",
    "continued words": "A='x'\\\n'y'\nRUN a=${A}\\\nb \\\n c='1 \\\n2' \"d\n $A\" e=\\'$A\\' \\${f} 2>&1 g=1 | cat",
    "a comment ends the command": "RUN a=1 \\\n# b=2 \\\n c.d=3\ntrue",
    "here document": "cat >/dev/null <<EOF\nRUN no=1\nEOF\nRUN yes=1",
    "eval": """C="RUN a=1"; C+=" b='2 3'"; eval "$C" """,
    "child shell": """A=1; export B=2; C=3 bash -c 'RUN a=${A:-0} b=$B c=$C $1' name d=4""",
    "exit after a launch": "if true; then RUN a=1; exit 0; fi\nRUN b=2",
    "wrapper": "N=4 bash inner.sh x=1",
    "set -a": "set -ea; N=3; set +a; bash inner.sh",
    "set +a": "set -o allexport; set +o allexport; N=3; bash inner.sh",
    "set without dashes": 'set -eo pipefail a=1 b=2; RUN "$@"',
    "a list of exports": 'V="A=1 B=2"; export $V; RUN $A $B',
    "IFS joins": r"""F=(a.x b.x c.x); J=$(IFS=,; echo "${F[*]}"); j() { local IFS=$1; shift; echo "$*"; }
        K="${F[*]}"; IFS=:; RUN "$J" "$K" "$(j + 1 2)" "${F[*]%.x}" "${F[*]:1}" ${#F[*]} "$*" """,
    "IFS splits": r"""S="a,,b c, d,"; O=$IFS; IFS=,; A=($S); IFS=", "; B=($S); IFS=$'\n\t'; C=($S); IFS=$O
        RUN "${A[@]}" "${B[@]}" "${C[@]}" $S""",
    "backtick comments": "RUN a=1 \\\n  `# b=2` \\\n  c=3 `#why` \\\n  d=4",
    "quoted wildcards": r"""A=("d/*" 'e?' f\* +k=[a/b,c] l=*); RUN "${A[@]}" """,
    "source": "N=2; set -- y=1; source ./inner.sh",
}
SCRIPTS |= {name: text.replace("RUN", RUN) for name, text in IDIOMS.items()}


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the reference")
@pytest.mark.parametrize("name", SCRIPTS)
def test_arguments_are_those_that_bash_passes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    script, python = tmp_path / "run.sh", tmp_path / "python3"
    script.write_text(SCRIPTS[name])
    (tmp_path / "more.sh").write_text("sourced=yes")
    (tmp_path / "inner.sh").write_text(f'{RUN} n=${{N:-1}} "$@"')
    python.write_text('#!/bin/sh\n[ "$1" = -m ] && shift 2 && printf "%s\\0" "$@" > "$0.arguments"')
    python.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "GIVEN": "given"}
    subprocess.run(["bash", script, "first", "two words"], env=environment, check=True)
    launch = find_launch(SCRIPTS[name], script, ["first", "two words"], environment)
    assert list(map(known_part, launch.arguments)) == (tmp_path / "python3.arguments").read_text().split("\0")[:-1]


def read(text):
    launch = find_launch(text, Path("run.sh"), [], {})
    return Settings(launch.arguments, launch.variables, "")


def test_nothing_is_run(tmp_path):
    read(f"touch {tmp_path}/a; x=$(touch {tmp_path}/b); echo > {tmp_path}/c; {RUN} k=`touch {tmp_path}/d`")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("n=$(nvidia-smi -L | wc -l)", "the output of wc"),
        ("n=1\nif grep -q a b; then n=2; fi", r"\$n, set by a loop or condition near line 2"),
        ("n=1; for x in $(ls); do n=2; done", "set by a loop"),
        ("n=1; while true; do n=$((n + 1)); done", "set by a loop"),
        ("n=1; f() { grep -q x y && return; n=2; }; f", "set by a loop or condition"),
        ("n=$(grep -q x y >/dev/null && echo 1 || echo 2)", "a condition near line 1"),
        ("n=1; read -r n < file", "`read` on line 1"),
        ("n=1$(date +%s)0", "the output of date"),
        (': "${n:?set it}"', r"\$n, which is not set"),
        ("export $(grep -v '^#' my.env | xargs); n=${N:-1}", r"\$N, which `export` on line 1 may set"),
        ('while read -r line; do export "$line"; done < my.env; n=${N:-1}', "`export`"),
        ('n=1; eval "$(python3 cfg.py)"', "`eval`"),
        ("source /absent.env; n=$((N + 1))", "`source /absent.env`"),
        ("source <(python3 cfg.py); n=${N:-1}", "`source"),
        ("source /absent.env; if [[ -v N ]]; then n=2; fi", "set by a loop or condition"),
        ("n=1; declare -n other=n; other=2", "`declare`"),
        ("F=(d/*.parquet); n=${#F[@]}", r"what d/\*.parquet expands to"),
        ("F=(a d/{b,c}); n=${F[2]}", "expands to"),
        ("n=1; for f in d/?.parquet; do n=$((n + 1)); done", "set by a loop"),
        ("#SBATCH --nodes=2-4\nn=${SLURM_NNODES:-1}", "Slurm"),
        ("#SBATCH --nodes=2\nn=${SLURM_GPUS_ON_NODE:-8}", "Slurm"),
        ("MY_N=$(nproc); n=$((MY_N * 2))", "the output of nproc"),
    ],
)
def test_a_value_that_only_running_could_tell_is_never_guessed(before, cause):
    with pytest.raises(RecipeError, match=f"trainer.nnodes depends on .*{cause}"):
        read(f"{before}\n{RUN} trainer.nnodes=$n").count("trainer.nnodes", 1, "")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("docker run --gpus all -e N=4 image bash inner.sh", 4),
        ("srun --export=ALL,M=2,N=4 bash inner.sh", 4),
        ("export N=4; timeout 5h srun --overlap -w node bash inner.sh", 4),
        ('source venv/bin/activate; eval "$(conda shell.bash hook)"; bash inner.sh', 1),
        ("(source absent.env); bash inner.sh", 1),
        ("source absent.env; N=4 bash inner.sh", 4),
        ("source my.env; source inner.sh", 2),
        ("export N=4; docker run image bash inner.sh", None),
        ("export N=4; srun --export=NONE bash inner.sh", None),
        ("export N=4; env -i bash inner.sh", None),
        ("ray job submit --runtime-env=env.yaml -- bash inner.sh", None),
        ("source absent.env; bash inner.sh", None),
        ("cat > my.env <<END\nN=4\nEND\nsource my.env; source inner.sh", None),
        ("cat <<END > my.env\nN=4\nEND\nsource my.env; source inner.sh", None),
        ("cat <<END | tee my.env\nN=4\nEND\nsource my.env; source inner.sh", None),
        ("sed -i s/2/4/ my.env; source my.env; source inner.sh", None),
    ],
)
def test_a_variable_is_followed_to_the_launch_or_is_unknown(tmp_path, monkeypatch, text, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner.sh").write_text(f"{RUN} n=${{N:-1}}")
    (tmp_path / "my.env").write_text("N=2")
    if value:
        assert read(text).value("n") == value
    else:
        with pytest.raises(RecipeError, match=r"n depends on \$N, which .* may set"):
            read(text).value("n")


def test_the_environment_settles_a_variable_that_is_in_doubt():
    found = find_launch(f"source /absent.env\n{RUN} n=${{N:-1}}", Path("run.sh"), [], {"N": "4"})
    assert (found.arguments, "unknown after `source /absent.env`" in found.notes[-1]) == (["n=4"], True)


@pytest.mark.parametrize(
    "options", ["--job-name=x --nodes=4\n#SBATCH --gres=gpu:2", "-N 1 --gpus-per-node h100:2\n#SBATCH -N4 # -N 8"]
)
def test_every_option_of_slurms_header_is_read(options):
    found = read(f"#SBATCH {options}\n{RUN} a=${{SLURM_NNODES:-1}} b=${{SLURM_GPUS_ON_NODE:-8}}\n#SBATCH -N 9")
    assert (found.value("a"), found.value("b")) == (4, 2)


@pytest.mark.parametrize("test", ["[ -d /absent ]", "[[ -d /absent ]]", "test -d /absent"])
def test_a_file_test_is_noted(test):
    found = find_launch(f"m=a; if {test}; then m=b; fi\n{RUN} m=$m", Path("run.sh"), [], {})
    assert (found.arguments, "Line 1 tests `-d /absent`, which fails here" in found.notes[0]) == (["m=a"], True)


def test_slurms_header_gives_the_nodes_and_an_unset_variable_is_reported():
    found = read(f"#SBATCH --nodes=4\n{RUN} a=$SLURM_JOB_NUM_NODES b=$GPUS c=${{a}}x +d='${{a}}'")
    assert (found.value("a"), found.value("b", 8), found.value("d")) == (4, 8, 4)
    assert found.notes == ["$GPUS is not set, so b is taken as 8."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "no command such as"),
        (f"{RUN}\n{RUN}", "more than once, on lines 1 and 2"),
        (f'\n{RUN} a="1', 'line 2: `"` is missing'),
        (f"if true; then {RUN}", "`fi` is missing"),
        (f"{RUN} a=1 \\ \n b=2", "must have nothing after it"),
        (f"{RUN} a=1 stray", "not a Hydra override"),
        (f"for lr in 1 2; do {RUN}; done", "more than once, on line 1"),
        (f"case x in y) ;; *) echo 'no such mode'; exit 1 ;; esac\n{RUN}", 'exits on line 1, .*"no such mode"'),
        (f"if [ x = y ]; then :; else exit 1; fi\n{RUN}", "exits on line 1"),
        (f'[ -n "$MODEL" ] || exit 1\n{RUN}', "exits on line 1"),
        (f"bash <<END\n{RUN} a=1\nEND", "line 1 has the launch in a here-document"),
        ("f() { f; }; f", "nests too deeply"),
        ("a=x\n" + "a=$a$a\n" * 40, "grows past"),
        ("a=(x)\n" + 'a=("${a[@]}" "${a[@]}")\n' * 40, "grows past"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused_with_the_cause(text, message):
    with pytest.raises(RecipeError, match=message):
        read(text)


def test_a_failed_check_and_lost_overrides_are_noted():
    text = f"if [ ! -f /no/data ]; then echo 'no data'; exit 1; fi\n{RUN} a.b=1\n  c.d=2"
    found = find_launch(text, Path("run.sh"), [], {})
    assert found.arguments == ["a.b=1"]
    assert ['line 1: "no data"' in found.notes[1], "before line 3" in found.notes[2]] == [True, True]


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
