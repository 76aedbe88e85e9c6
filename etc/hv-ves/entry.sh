#!/bin/sh
# Starts the collector as HV-VES's image would. It takes HV-VES's two options; any after those go to pbcollector.
set -eu

while [ $# -gt 1 ]; do
    case $1 in
        -c | --configuration-file) VESHV_CONFIGURATION_FILE=$2 ;;
        -H | --health-check-api-port) export VESHV_HEALTH_CHECK_API_PORT="$2" ;;
        *) break ;;
    esac
    shift 2
done

volume=${PBTWIST_VOLUME:-/var/lib/pbtwist}
if [ ! -w "$volume" ]; then
    # A writable folder that is no volume is pbtwist's to warn of. ONAP's chart evicts a pod with over 128 MiB in /tmp.
    echo "$volume can't be written, so the journal is small and goes when the pod does: mount a volume there" >&2
    volume=${TMPDIR:-/tmp}
    export PBTWIST_JOURNAL_MAX_SIZE="${PBTWIST_JOURNAL_MAX_SIZE:-32MiB}"
fi

trap '' HUP  # Until pbtwist has loaded, it would end the process.
exec twistd -n --pidfile= pbcollector --data-dir "$volume/pbtwist-data" \
    --hv-ves-config "${VESHV_CONFIGURATION_FILE:-/etc/ves-hv/configuration/base.json}" "$@"
