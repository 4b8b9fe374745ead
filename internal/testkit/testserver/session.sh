#!/bin/sh
# Runs a test binary in a session of its own. Linux shares the processors among sessions
# first, so a package that keeps them busy cannot starve another.
setsid "$@" &
trap 'kill $!' INT TERM
wait $!
