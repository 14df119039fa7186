#!/bin/bash
# Spark on Kubernetes starts a pod with the word "driver" or "executor". PySpark's wheel has no script for that.
set -euo pipefail

case "${1:-}" in
driver)
    shift
    exec "$SPARK_HOME/bin/spark-submit" --deploy-mode client \
        --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "$@"
    ;;
executor)
    options=()
    for ((number = 0; ; number++)); do
        name="SPARK_JAVA_OPT_$number"
        [[ -v $name ]] || break
        options+=("${!name}")
    done
    folders="${SPARK_CONF_DIR:-$SPARK_HOME/conf}:${HADOOP_CONF_DIR:-.}:$PWD"
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" -cp "$folders:$SPARK_HOME/jars/*:${SPARK_CLASSPATH:-.}" \
        org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
        --app-id "$SPARK_APPLICATION_ID" --driver-url "$SPARK_DRIVER_URL" \
        --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
        --hostname "$SPARK_EXECUTOR_POD_IP" --podName "$SPARK_EXECUTOR_POD_NAME" \
        --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
    ;;
*)
    exec "$@"
    ;;
esac
