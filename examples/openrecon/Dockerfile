# The gateway and a CPU server in one OpenRecon container. docs/scanner.md says how to build it.
FROM stillvox
ARG METADATA
LABEL "com.siemens-healthineers.magneticresonance.openrecon.metadata:1.1.0"=$METADATA
USER root
ENTRYPOINT []
CMD ["sh", "-c", "stillvox-server --device cpu --listen 127.0.0.1:50051 --metrics-listen off & until stillvox health; do sleep 1; kill -0 $! || exit 1; done; exec stillvox-mrd --listen 0.0.0.0:9002 --volume-timeout 3600"]
