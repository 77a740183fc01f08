# ray get-auth-token --generate
# ray up cluster/launcher/gcp.yaml
# ray dashboard cluster/launcher/gcp.yaml &
# SOURCE=gs://lab/uploads CORPUS=gs://lab/corpus rollmill run cluster/jobs/convert.yaml --submit http://127.0.0.1:8265
# ray down cluster/launcher/gcp.yaml
#
# Run them from the root of the checkout, after `python -m build --wheel`. Set the project and the zone, and
# give Ray's service account the role Storage Object User on the bucket.
cluster_name: rollmill
max_workers: 64
upscaling_speed: 4
idle_timeout_minutes: 3
provider:
  type: gcp
  project_id: my-project
  region: us-central1  # The bucket's.
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

available_node_types:
  head:  # It runs the driver and no work, and is not preemptible.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  spot:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 16}
    node_config:
      machineType: n2-standard-16
      disks: *disk
      scheduling: {preemptible: true}
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@my-project.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
head_node_type: head

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/rollmill/dist: dist
  ~/rollmill/constraints.txt: constraints.txt
setup_commands:
  - test -d ~/venv || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - ~/venv/bin/pip install --constraint ~/rollmill/constraints.txt "$(ls ~/rollmill/dist/*.whl)[cluster]" gcsfs google-api-python-client
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
