#!/bin/sh
# Installs stepforge into a trainer. This only finds a Python. The rest is in modules/stepforge/installer.
case " $* " in *" --yes "* | *" --help "*) asks= ;; *) asks=1 ;; esac
if [ "$asks" ] && [ "$DISPLAY$WAYLAND_DISPLAY" ] && [ ! -t 0 ] && [ ! -t 1 ] && [ ! -p /dev/stdin ]; then # a double click
    for window in "gnome-terminal --" "ptyxis --" "konsole -e" "xfce4-terminal -x" "x-terminal-emulator -e" "xterm -e"; do
        command -v "${window% *}" >/dev/null && exec $window sh "$0" "$@"
    done
fi
finish() { [ "$asks" ] && [ -t 0 ] && printf '\nPress Enter to close. ' && read -r _; exit "$1"; }
works() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' >/dev/null 2>&1 && python=$1; }
search() {
    for folder; do for inner in . .. app backend/sd_scripts; do for name in venv .venv conda_env env .; do
        works "$folder/$inner/$name/bin/python" && return
    done; done; done
    works python3 || works python
}
until search "$@" "${STEPFORGE_TYPED:-.}"; do
    echo "stepforge needs Python 3.10 or newer, such as your trainer's own. A trainer with an older one must be set up again."
    [ "$asks" ] && printf "Drag the trainer's folder, or its conda environment's, into this window, and press Enter: " &&
        read -r typed && [ "$typed" ] || finish 1
    typed=${typed#[\'\"]} && export STEPFORGE_TYPED="${typed%[\'\"]}"
done
"$python" "$(dirname "$0")/modules/stepforge/installer/start.py" "$@"
finish $?
