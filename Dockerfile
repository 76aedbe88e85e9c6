# pbtwist in the place of ONAP's HV-VES. See docs/from-hv-ves.md.
FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
COPY etc/hv-ves/entry.sh etc/hv-ves/healthcheck.sh /opt/ves-hv-collector/
COPY etc/hv-ves/base.json /etc/ves-hv/configuration/
RUN install -d -o 1410 -g 1410 -m 1777 /var/lib/pbtwist

# HV-VES's own user id, so that mounted key stores stay readable.
USER 1410:1410
EXPOSE 6060 6061
HEALTHCHECK CMD ["/opt/ves-hv-collector/healthcheck.sh"]
ENTRYPOINT ["/opt/ves-hv-collector/entry.sh"]
