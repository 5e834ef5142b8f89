"""The variables that Slurm, or a program in front of a shell, gives to a script."""

import re

from distrl.compiler.importers.verl.marks import unknown

_TRANSPARENT = re.compile(
    r"(?:.*/)?(?:srun|timeout|nice|stdbuf|setsid|numactl|taskset|env|uv|conda|run)|[\d.]+[smhd]?|\w+=.*", re.DOTALL
)
_OWN_ENVIRONMENT = re.compile(r"--(?:export(?!=ALL\b)|env|container|task-prolog).*|-[iu]?", re.DOTALL)


def slurm_variables(text: str) -> dict[str, list[str]]:
    """What the `#SBATCH` lines tell. In a batch script, Slurm's other variables are unknown."""
    if not re.search("^#SBATCH", text, re.MULTILINE):
        return {}
    header = re.split(r"^[ \t]*[^#\s]", text, maxsplit=1, flags=re.MULTILINE)[0]  # sbatch reads no further
    options = re.sub("[\"']", "", " ".join(re.findall(r"^#SBATCH(\s[^#\n]*)", header, re.MULTILINE)))
    nodes = r"(?:--nodes[= ]|-N)\s*(\d+)"
    patterns = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_GPUS_PER_NODE": r"--gpus-per-node[= ]\s*(\S+)",
        "SLURM_GPUS_ON_NODE": r"(?:--gpus-per-node[= ]\s*|--gres[= ]\s*gpu:)(?:[\w.-]+:)?(\d+)",
    }
    found = {name: re.findall(rf"\s{pattern}(?!\S)", options)[-1:] for name, pattern in patterns.items()}
    variables = {name: values for name, values in found.items() if values}
    return variables | launcher_variables(re.findall(r"--export=\S+", options)) | {"SLURM_*": [unknown("Slurm")]}


def launcher_variables(launcher: list[str]) -> dict[str, list[str]]:
    """Such as `docker run -e A=1` and `srun --export=ALL,A=1` set."""
    variables: dict[str, list[str]] = {}
    for word in launcher:
        if re.match("-N|--nodes", word):
            variables["SLURM_NNODES"] = [unknown(f"`{launcher[0]} {word}`")]
        for item in word.removeprefix("--export=").split(",") if word.startswith("--export=") else [word]:
            if assignment := re.fullmatch(r"(?:--env=|-e)?(\w+)=(.*)", item, re.DOTALL):
                variables[assignment[1]] = [assignment[2]]
    return variables


def passes_environment(launcher: list[str]) -> bool:
    """Whether it is known to hand on the script's variables, and to add none but those that it names."""
    for before, word in zip(["", *launcher], launcher, strict=False):
        is_option = word.startswith("-") or re.fullmatch("-[^=]+", before)
        if _OWN_ENVIRONMENT.fullmatch(word) or not (is_option or _TRANSPARENT.fullmatch(word)):
            return False
    return True
