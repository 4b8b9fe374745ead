#!/bin/sh
# Builds the image of test servers unless it exists, and prints its name.
set -eu
cd "$(dirname "$0")"
exec 9<Dockerfile
flock 9 # test packages run side by side

image="distlock-test-servers:$(cksum <Dockerfile | cut -d' ' -f1)"
have() { docker image inspect "$1" >/dev/null 2>&1; }

if ! have "$image"; then
	base=debian:bookworm-slim
	# Without the official base, a Debian machine makes one from its own package source.
	if ! have "$base" && command -v debootstrap >/dev/null && [ "$(id -u)" = 0 ]; then
		suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
		base="distlock-test-base:$suite"
		if ! have "$base"; then
			mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | head -n 1)
			root=$(mktemp -d)
			trap 'rm -rf --one-file-system "$root"' EXIT
			chmod 755 "$root"
			debootstrap --variant=minbase "$suite" "$root" "${mirror:?no Debian package source is known: run apt-get update}" >&2
			tar -C "$root" --exclude './var/cache/apt/archives/*.deb' -c . | docker import - "$base" >&2
		fi
	fi
	DOCKER_BUILDKIT=0 docker build --network host --force-rm --build-arg "BASE=$base" --tag "$image" - <Dockerfile >&2
fi
echo "$image"
