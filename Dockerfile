# Any Debian 12 or later. glibc is needed, because NVML is loaded from the host's driver.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3 libstdc++6 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old /var/log/apt

FROM python AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-pip
COPY . /source
# Both secrets are optional. They point pip at a private index without entering a layer.
# pip byte-compiles what it installs, which a read-only root could not do at start.
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    python3 -m venv --without-pip /opt/numa-device-plugin \
 && pip --python /opt/numa-device-plugin/bin/python install --no-cache-dir --compile /source

FROM python
COPY --from=build /opt/numa-device-plugin /opt/numa-device-plugin
ENV PATH=/opt/numa-device-plugin/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
ENTRYPOINT ["numa-device-plugin"]
CMD ["serve"]
