"""What ZooKeeper and etcd share: ordered keys, and watches on their deletion."""
