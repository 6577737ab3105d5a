# Build from the repository's root: docker build --file deploy/Dockerfile --target server --tag headrace .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/app/constraints.txt PYTHONUNBUFFERED=1
# A named volume takes the owner of the folder that it is first mounted on.
RUN useradd --create-home --uid 10001 headrace && install --directory --owner headrace /cache /data
WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY server server
COPY protos protos

FROM base AS trainer
RUN pip install '.[torch]'
COPY examples examples
USER 10001

# One image serves as Ray's head, as its workers and as the service, as all must have the same versions.
FROM base AS server
RUN pip install '.[server,text,audio]'
COPY deploy/node.sh deploy/node.sh
# KubeRay starts Ray without node.sh, so the image itself keeps all pods from metadata addresses and from reporting use.
RUN echo '{}' > /home/headrace/ray_bootstrap_config.yaml
ENV HOME=/home/headrace HEADRACE_CACHE=/cache RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off
ENV RAY_worker_niceness=0 AWS_EC2_METADATA_DISABLED=true
USER 10001
EXPOSE 7070 7071
CMD ["headrace", "serve", "--data-root", "/data"]
