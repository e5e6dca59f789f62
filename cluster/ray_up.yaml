# A Ray cluster on AWS, whose GPU workers come and go with the queue. See docs/cluster.md.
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

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}   # no Decoder here
    node_config:
      InstanceType: m7i.2xlarge
      BlockDeviceMappings:   # this disk holds the request log, so it outlives the head
      - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, DeleteOnTermination: false}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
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
head_start_ray_commands:
- ray start --head --disable-usage-stats --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
- serve run --non-blocking --address auto /config/serve_config.yaml
worker_start_ray_commands:
- ray start --address=$RAY_HEAD_IP:6379
