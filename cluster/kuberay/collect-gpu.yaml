# kubectl create secret generic rollmill-storage --from-env-file=storage.env   # AWS_ACCESS_KEY_ID=… and the like
# kubectl apply -f cluster/kuberay/collect-gpu.yaml
#
# For a policy on GPUs. Set the image and the variables first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmill-collect-gpu
spec:
  entrypoint: rollmill run /home/rollmill/jobs/collect.yaml --json
  backoffLimit: 0  # KubeRay would start a new cluster for any failure, even a wrong option.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 120}
    headGroupSpec:  # It runs the driver and no work. Keep it off spot nodes.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/rollmill:0.2.0
              envFrom: &storage [{secretRef: {name: rollmill-storage}}]
              env:
                - {name: CORPUS, value: "s3://lab/corpus"}
                - {name: ENVIRONMENT, value: "CartPole-v1"}
                - {name: EPISODES, value: "100000"}
                - {name: GPUS_PER_WORKER, value: "0.25"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
