# A Ray cluster on AWS, whose GPU workers come and go with the queue. See docs/deploying.md.
cluster_name: tokenlift
max_workers: 4
idle_timeout_minutes: 1

provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

docker:
  image: tokenlift:0.1.0
  container_name: tokenlift
  run_options:
  - --shm-size=16g
  - --ulimit nofile=65536:65536
  - --volume /var/lib/tokenlift:/weights
  - --volume /var/lib/tokenlift-state:/state
  head_run_options: [--env NVIDIA_VISIBLE_DEVICES=void]
  worker_run_options: [--gpus all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}   # no Decoder here
    node_config:
      # Ray's default image has too old a driver. Put in the id that this prints for your region:
      # aws ssm get-parameter --query Parameter.Value --name \
      #   /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-SEE-ABOVE
      InstanceType: m7i.2xlarge
      BlockDeviceMappings:   # this disk holds the request log, so it outlives the head
      - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, DeleteOnTermination: false}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      ImageId: *image
      InstanceType: g6e.2xlarge
      BlockDeviceMappings:
      - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}

# Each node's path, and the one on the machine that runs `ray up`, from the repository's root.
file_mounts:
  /config/serve_config.yaml: cluster/serve_config.yaml
  /keys/default: ~/.config/tokenlift/keys
  /weights/token: ~/.cache/huggingface/token   # remove this line if you have none

initialization_commands:
- sudo install -d -o 1000 /var/lib/tokenlift /var/lib/tokenlift-state
setup_commands: []
head_setup_commands:
- pip install --user boto3
# A later `ray up` leaves a running Ray alone, and deploys the settings again.
head_start_ray_commands:
- wget -q -O /dev/null http://127.0.0.1:8265/api/gcs_healthz ||
  ray start --head --disable-usage-stats --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
- serve run --non-blocking --address auto /config/serve_config.yaml
worker_start_ray_commands:
- wget -q -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz ||
  ray start --address=$RAY_HEAD_IP:6379
