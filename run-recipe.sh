#!/bin/sh
# ./run-recipe.sh RECIPE [options] is `sparkserve run`. See --help.
exec "$(dirname "$(readlink -f "$0")")/scripts/sparkserve" run "$@"
