#!/bin/sh
# Removes stepforge from a trainer.
exec sh "$(dirname "$0")/install.sh" --undo "$@"
