"""Reading the training command out of .bat, .ps1 and .sh files, which are never run."""

from pathlib import Path

import pytest

from train_utils.commands.from_kohya.main import main

from .test_from_kohya import LORA, config_of, refusal

pytestmark = pytest.mark.quick

COMMAND = f"""{LORA} --train_data_dir 'my images' --output_name toy_2 --resolution 768,768 --network_dim 8
    --network_args conv_dim=4 conv_alpha=2 --network_train_unet_only --min_snr_gamma 5 --learning_rate 1e-4"""

SH = r"""#!/usr/bin/env bash
set -euo pipefail
HERE="$(cd "$(dirname "$0")" && pwd)"  # It isn't needed (for training).
source venv/bin/activate
export NAME=toy RANK="${RANK:-8}"
DATA='my images'
gamma=5; kind=sdxl
say() { echo "[$(date)] $*"; }
cat > notes.txt <<EOF
python sdxl_train.py --it's only text
EOF
if [ ! -d "$DATA" ]; then
  echo "run python sdxl_train_network.py later" >&2
  exit 1
fi
EXTRA=(
  --resolution 768,768  # Not (yet) 1024.
  "--learning_rate=1e-4"
)
if [ $kind == "sd1" ]; then script=train_network.py
elif [[ $kind == sdxl ]]; then script=sdxl_train_network.py
else script=other_train.py; fi
[[ $gamma -ne 0 ]] && EXTRA+=(--min_snr_gamma "$gamma")
[ -z "$NAME" ] && EXTRA+=(--color_aug)
CONV="conv_dim=4 conv_alpha=2"
touch ran
cd sd-scripts && "$PYTHON" "./$script" \
  --train_data_dir="$DATA" --output_name "${NAME}_2" \
  --network_dim=$RANK\
  --network_args $CONV --network_train_unet_only \
  --huggingface_token "$HF_TOKEN" --logging_dir "$HERE/logs" \
  "${EXTRA[@]}" "$@" 2>&1 | tee "$HERE/log.txt"
"""

BAT = r"""@echo off
setlocal enabledelayedexpansion
rem python sdxl_train.py & so on
:: 100% a comment
set "NAME=toy"
set REVISION="2"
set Rank=8
set DATA=my images
set GAMMA=5
set EXTRA=--resolution 768,768
call venv\Scripts\activate.bat
if not exist "%DATA%" (
    echo Nothing there (yet^)
    goto :failed
)
for /f %%c in ('dir /b') do set count=%%c
if "%GAMMA%"=="0" (
    set EXTRA=%EXTRA% --color_aug
) else (
    set EXTRA=!EXTRA! --min_snr_gamma %GAMMA%
)
if defined FLIP set EXTRA=%EXTRA% --flip_aug
echo. > ran
cd /d "%~dp0" && "C:\my tools\accelerate.exe" launch --num_cpu_threads_per_process=2 C:\sd\sdxl_train_network.py ^
  --train_data_dir="%DATA%" ^
  --output_name="%NAME%_%REVISION%"^
  --network_dim=%RANK%^
  --network_args "conv_dim=4" "conv_alpha=2" --network_train_unet_only ^
  --learning_rate 1e-4 %EXTRA% %* > log.txt 2>&1
:failed
pause
"""

PS1 = r"""<# Trains, as in
   python sdxl_train.py #>
param(
    [string]$Name = 'toy',  # Don't use spaces.
    [int]$Rank = 8,
    [switch]$Flip
)
$root = Split-Path (Split-Path $PSScriptRoot)
$data = "my" + ' images'
$gamma = 5; $kind = "SDXL"; $colour = 0
$env:PYTHONUTF8 = 1
. .\venv\Scripts\Activate.ps1
if (-not (Test-Path $data)) { throw "No $data" }
$more = [System.Collections.ArrayList]::new()
$fixed = @(
    "--resolution", "768,768"  # Not (yet) 1024.
    '--learning_rate=1e-4'
)
$fixed += "--network_train_unet_only"
if ($kind -eq "sd1") {
    $script = "train_network.py"
}
elseif ($kind -eq "sdxl") { $script = "sdxl_train_network.py" }
else { $script = "other_train.py" }
if ($gamma -ne 0) { [void]$more.Add("--min_snr_gamma=" + $gamma) }
if ($colour) { $more.Add("--color_aug") | Out-Null }
if ($Flip) { $fixed += "--flip_aug" }
New-Item ran
try {
    & "$root\python.exe" -m accelerate.commands.launch ".\$script" `
        --train_data_dir=$data --output_name "$($name)_2"`
        --network_dim $Rank --logging_dir (Join-Path $root 'logs') `
        --network_args conv_dim=4 "conv_alpha=2" @fixed $more 2>&1 | Tee-Object log.txt
} finally { Pop-Location }
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("a.sh", SH), ("a.bat", BAT), ("A.CMD", BAT), ("a.ps1", PS1)], ids=range(4))
def test_a_script_gives_the_config_of_its_command(name, text, line_end):
    Path(name).write_text(text, encoding="utf-8-sig", newline=line_end)
    expected = config_of(COMMAND)
    assert config_of(name) == expected and expected["rank"] == 8 and not Path("ran").exists()
    assert config_of(f"{name} --network_dim 2")["rank"] == 2


@pytest.mark.parametrize("mark", ["^", "\\", "`"])
def test_a_line_end_that_is_glued_to_a_word(mark):
    words = [LORA, f"--output_name=toy{mark}", "--network_dim", f"8{mark}", "--output_dir", "D:\\", mark]
    text = f'{LORA} --output_name="toy"{mark}\n--network_dim=8{mark} \n  --output_dir "D:\\\\"'
    Path("command.txt").write_text(text)
    for index, command in enumerate([words, [text], ["command.txt"]]):
        main([f"{index}.toml", *command])
        written = Path(f"{index}.toml").read_text()
        assert 'output_dir = "D:/toy"' in written and "rank = 8" in written


def test_a_caption_may_end_in_such_a_mark():
    assert config_of(f"{LORA} --caption_suffix ^_^ --network_dim 8")["caption_suffix"] == "^_^"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "\npython {} --network_dim $RANK", "--network_dim: the variable RANK on line 2 is not set in a.sh"),
        ("a.sh", "R=$(touch ran)\npython {} --network_dim=$R", "--network_dim: line 1 would have to be run"),
        ("a.sh", "R=4\nif [ -f x ]; then R=8; fi\npython {} --network_dim $R", "R depends on a condition or loop up"),
        ("a.sh", "R=4\n. ./more.sh\npython {} --network_dim $R", "the file that line 2 runs may change R"),
        ("a.sh", "R=4\nread -p 'Rank?' R\npython {} --network_dim $R", "line 2 would have to be run"),
        ("a.sh", "python {} \\\n # --seed 1 \\\n --network_dim 8", "line 3 does not belong to the command"),
        ("a.bat", "python {} ^\n --network_dim %RANK%", "the variable RANK on line 2 is not set"),
        ("a.bat", "set /a R=2*4\npython {} --network_dim %R%", "line 1 would have to be run to give the value of R"),
        ("a.bat", "set R=4\nif exist x goto go\nset R=8\n:go\npython {} --network_dim %R%", "R depends on a condition"),
        ("a.bat", "python {}\n --network_dim 8", "line 2 does not belong to the command"),
        ("a.ps1", "$r = 2 * 4\npython {} --network_dim $r", "line 1 would have to be run"),
        ("a.ps1", "$r = 2 + 4\npython {} --network_dim $r", "line 1 would have to be run"),
        ("a.ps1", "$r = 4\nif (Test-Path x) {{ $r = 8 }}\npython {} --network_dim=$r", "r depends on a condition"),
    ],
)
def test_a_value_that_needs_running_stops_by_name_and_line_until_it_is_given(name, text, message, monkeypatch):
    monkeypatch.setenv("RANK", "64")
    Path(name).write_text(text.format(LORA))
    said = refusal(name)
    assert message in said and said.endswith("--skip network_dim") and not Path("ran").exists()
    assert config_of(f"{name} --network_dim 16")["rank"] == 16
    assert config_of(f"{name} --skip network_dim")["rank"] == 4


def test_flags_under_an_open_condition_stop_it():
    Path("a.sh").write_text(f'A=(--seed 3)\n[ -d x ] && A+=(--flip_aug)\npython {LORA} "${{A[@]}}"')
    assert refusal("a.sh").endswith("--skip A")
    config = config_of("a.sh --skip A")
    assert config["seed"] == 3 and "random_flip" not in config


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "python {0} --seed 1\n\npython {0} --seed 2", "several training commands, on lines 1, 3"),
        ("a.sh", "for s in 1 2; do\n python {} --seed $s\ndone", "line 2: the training command is in a loop"),
        ("a.sh", "go() {{\n python {}\n}}\ngo", "line 2: the training command is in a loop or function"),
        ("a.bat", "for %%s in (1 2) do (\n python {}\n)", "line 2: the training command is in a loop"),
        ("a.bat", "call :go\ncall :go\n:go\npython {}", "line 4: the training command is in a loop or function"),
        ("a.ps1", "foreach ($s in 1,2) {{\n python {}\n}}", "line 2: the training command is in a loop"),
        ("a.sh", "accelerate launch $SCRIPT --seed 1", "the variable SCRIPT on line 1 is not set"),
        ("a.sh", "echo python {}", "has no command that starts one of kohya's scripts"),
        ("a.bat", "python flux_train_network.py", "'flux_train_network.py' is not translated"),
    ],
)
def test_a_script_needs_one_command_that_runs_once(name, text, message):
    Path(name).write_text(text.format(LORA))
    assert message in refusal(name)


def test_a_scripts_config_is_found_from_where_it_would_run():
    Path("shared/sd").mkdir(parents=True)
    Path("shared/k.toml").write_text("network_dim = 12\nseed = 1")
    Path("shared/a.bat").write_text(f"cd sd\npython {LORA} --config_file ..\\k.toml --seed 2")
    assert config_of("shared/a.bat").items() >= {"rank": 12, "seed": 2}.items()


def test_a_scripts_secrets_and_text_reach_no_shell(capsys):
    launch = "HF_TOKEN=hf_secret accelerate launch --multi_gpu --main_process_ip '$(boom)'"
    Path("a.sh").write_text(f"KEY=hf_secret\n{launch} {LORA} --wandb_api_key $KEY --token=$KEY")
    said = refusal("a.sh")
    config_of("a.sh --skip main_process_ip token")
    assert said.endswith("--skip main_process_ip token")
    said += capsys.readouterr().out + Path("new.toml").read_text()
    assert "hf_secret" not in said and "boom" not in said and "Set HF_TOKEN" in said


@pytest.mark.parametrize("name", ["a.sh", "a.bat", "a.ps1"])
@pytest.mark.parametrize("mark", ["\\", "^", "`"])
def test_lines_go_on_with_another_shells_mark_too(name, mark):
    Path(name).write_text(f"accelerate launch {mark}\n{LORA} --seed 3 {mark}\n  --network_dim 8")
    assert config_of(name).items() >= {"seed": 3, "rank": 8}.items()


@pytest.mark.parametrize("encoding", ["gbk", "cp932", "utf-16"])
def test_a_script_in_another_encoding_is_named_and_saving_it_again_works(encoding):
    text = f"# ソチタ\r\npython {LORA} --network_dim 8\r\n"
    Path("a.ps1").write_bytes(text.encode(encoding))
    assert "save it again as UTF-8" in refusal("a.ps1")
    Path("a.ps1").write_bytes(text.encode("utf-8-sig"))
    assert config_of("a.ps1")["rank"] == 8
