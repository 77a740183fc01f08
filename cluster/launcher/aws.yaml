# ray get-auth-token --generate
# ray up cluster/launcher/aws.yaml
# ray dashboard cluster/launcher/aws.yaml &
# SOURCE=s3://lab/uploads CORPUS=s3://lab/corpus rollmill run cluster/jobs/convert.yaml --submit http://127.0.0.1:8265
# ray down cluster/launcher/aws.yaml
#
# Run them from the root of the checkout, after `python -m build --wheel`. Set the region, the image (Ubuntu 24.04)
# and the instance profiles, which need cluster/bucket/policy.json. The head's also needs Ray's rights to start instances.
cluster_name: rollmill
max_workers: 64
upscaling_speed: 4
idle_timeout_minutes: 3
provider:
  type: aws
  region: us-east-1  # The bucket's.
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

available_node_types:
  head:  # It runs the driver and no work, and is not a spot instance.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image ami-0123456789abcdef0
      IamInstanceProfile: {Name: rollmill-head}
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100, VolumeType: gp3}}]
  spot:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      IamInstanceProfile: {Name: rollmill-worker}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
head_node_type: head

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/rollmill/dist: dist
  ~/rollmill/constraints.txt: constraints.txt
setup_commands:
  - test -d ~/venv || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - ~/venv/bin/pip install --constraint ~/rollmill/constraints.txt "$(ls ~/rollmill/dist/*.whl)[cluster]" boto3
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
