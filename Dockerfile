FROM python:3.15-slim AS build
# Further packages, such as those that hooks need.
ARG PACKAGES=""
COPY . /src
RUN python -m venv /opt/hanmq
RUN /opt/hanmq/bin/pip install --no-cache-dir "/src[postgres]" $PACKAGES

FROM python:3.15-slim
RUN useradd --system --uid 9993 hanmq && install -d -o hanmq -m 700 /data
COPY --from=build /opt/hanmq /opt/hanmq
ENV PATH=/opt/hanmq/bin:$PATH HANMQ_HOST=0.0.0.0
USER hanmq
WORKDIR /data
VOLUME /data
EXPOSE 9993
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["hanmq", "health"]
ENTRYPOINT ["hanmq"]
CMD ["serve"]
