# yaml-language-server: $schema=../docs/flow.schema.json
#
# What did each country spend on standard parcels? An order that cannot be read is set aside.
#
#     flowopt explain dags_examples/orders.yaml
#     flowopt run dags_examples/orders.yaml
flow: orders
dag:
  tags: [flowopt, example]
  params:
    folder: /tmp/flowopt-orders
    least: 10

functions:
  parcel_size:
    function: orders_functions.parcel_size
    pure: true
    bind: {grams: weight}

steps:
  - read: orders_data/customers.jsonl
    id: customers

  - read: orders_data/orders.csv
    id: orders
    types: {amount: "DECIMAL(9, 2)", weight: BIGINT}
    on_error: reject
    max_rejects: 5
  - derive:
      size: {function: parcel_size}
  - join: customers
    on: customer
  - filter: size <> 'freight' AND amount >= {{ params.least }}
  - aggregate:
      orders: count(*)
      spent: sum(amount)
    by: [country, size]
  - sort: [country, size]
  - write: "{{ params.folder }}/spending.csv"

  - rejects: orders
  - write: "{{ params.folder }}/bad_orders.csv"
    spreadsheet: true
