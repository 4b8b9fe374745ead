# Every server that the tests run in a container, from Debian's packages.
ARG BASE
FROM $BASE
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
 && mkdir -p /usr/share/man/man1 /etc/postgresql-common \
 && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      -o Dpkg::Options::=--force-confold -o Dpkg::Options::=--force-unsafe-io \
      redis-server etcd-server zookeeper postgresql mariadb-server memcached \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
