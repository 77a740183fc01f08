# kubectl create secret generic rollmill-storage --from-env-file=storage.env   # AWS_ACCESS_KEY_ID=… and the like
# kubectl apply -f cluster/kuberay/convert.yaml
#
# Set the image, the variables and the spot label first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmill-convert
spec:
  entrypoint: rollmill run /home/rollmill/jobs/convert.yaml --json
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
                - {name: SOURCE, value: "s3://lab/uploads"}
                - {name: CORPUS, value: "s3://lab/corpus"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: spot
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {karpenter.sh/capacity-type: spot}  # On GKE: cloud.google.com/gke-spot: "true"
            containers:
              - name: worker
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "15", memory: 30Gi}
