"""The Jinja templates of the HTML pages. They are in a .py file because a Flower bundle carries no .html."""

HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>can-flower: {{ name }}</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 1040px; margin: 24px auto; padding: 0 16px }
  h1, p, li { overflow-wrap: anywhere } summary { cursor: pointer; color: #56616e; font-size: 13px; margin: 4px 7px }
  section { flex: 1 1 380px; min-width: 0 } .notice { background: #fff5dc; color: inherit; padding: 8px 12px; margin-top: 14px }
  h1 { margin: 0 } h2 { margin: 26px 0 4px; font-size: 19px } p { margin: 4px 0 10px; color: #56616e }
  .row { display: flex; flex-wrap: wrap; gap: 12px 36px; align-items: flex-start }
  img { max-width: 100% } .wide { overflow-x: auto; max-width: 100% }
  .figure b { display: block; font-size: 28px }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 13px }
  th, td { padding: 3px 7px; text-align: right; border: 1px solid #fff; white-space: nowrap }
  tr > th:first-child { text-align: left } .absent { color: #8b95a1 }
  .upright th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; font-weight: 400 }
  .upright th:first-child { writing-mode: initial }
  .upright bdi { display: block; max-height: 11em; overflow: hidden; text-overflow: ellipsis }
  .name { text-align: left } .name bdi { width: max-content; max-width: min(12em, 24vw); white-space: normal; overflow-wrap: anywhere }
  .name bdi { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3; overflow: hidden }
  @media (max-width: 480px) { section th { white-space: normal } }
  .expert { font-weight: 700; outline: 2px solid #1c2530; outline-offset: -2px }
  .gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(190px, 1fr)); gap: 8px 14px }
  figure { margin: 0; font-size: 13px; overflow-wrap: anywhere }
  figure img { width: 100%; display: block; image-rendering: pixelated }
</style>
<h1>{{ name }}</h1>
"""
_OVERVIEW = """\
{% macro heat(value) -%}
  {% if value is none %}<td class="absent">n/a</td>
  {%- else %}<td style="background: hsl(205 70% {{ (97 - 0.4 * value) | round }}%)">{{ value | percent }}</td>
  {%- endif %}
{%- endmacro -%}
<p>{{ results.method }}, {{ settings.model.name }}, seed {{ results.seed }}:
{{ results.accuracy | length }} of {{ results.tasks | length }} tasks learnt,
{% if scored %}scored on {{ results.evaluated_on }} images{% elif results.evaluated_on and mends %}not scored since it was mended
{%- else %}with no images to score on{% endif %}.</p>
{% if mends %}<p id="mends">Mended: {% for mend in mends %}{{ mend.change }} <bdi>{{ mend.site if "site" in mend else mend.classes | join(" · ") }}</bdi>
after task {{ mend.after_task }}{{ "." if loop.last else "; " }}{% endfor %}</p>{% endif %}
<div class="row">
  {% for id, (figure, caption) in headlines.items() %}
  <div class="figure"><b id="{{ id }}">{{ figure }}</b>{{ caption }}</div>
  {% endfor %}
</div>
{% if results.final_accuracy is none %}
<p class="notice" id="unscored">{% set changed = mends | rejectattr("change", "eq", "rename") | selectattr("after_task", "eq", results.accuracy | length) | list %}
{{ "A mend has changed the model since it was scored, so there is no final accuracy." if changed else "Some tasks have no test images, so there is no final accuracy." if scored else "This model's accuracy is not known." }}
To measure it now, put pictures that it was not trained on in <code>FOLDER/&lt;class&gt;/</code> and run
<code>can-flower evaluate DIR FOLDER</code>, where <code>DIR</code> is this run's directory.
A new run is scored after every task if its data has a <code>test/</code> folder, or with <code>data.holdout=0.1</code>.</p>
{% endif %}
{% if results.suspects %}
<div class="notice" id="suspects">
{% for site, reason in results.suspects.items() %}
{% set done = results.defended.get(site) %}
<p><b><bdi>{{ site }}</bdi></b> looks wrong. {{ reason }}
{% if done %}The defence left out {{ done.left_out }} of its replies, and reduced {{ done.reduced }}.
{% elif settings.federation.defence == "none" %}Its replies counted in full. With <code>federation.defence=robust</code> they would not.{% endif %}</p>
{% endfor %}
</div>
{% endif %}
{% if results.absent %}
<p class="notice" id="absent">The images of <bdi>{{ results.absent | join(", ") }}</bdi> are missing. The next <code>extend</code> learns them, if the site is there.</p>
{% endif %}
{% if left_out and left_out.left_out %}
<p class="notice" id="left-out">The Gaussian head did not see {{ left_out.left_out | thousands }} of {{ left_out.images | thousands }}
training images ({{ (100 * left_out.left_out / left_out.images) | percent }}%), because a sum would have had fewer than
<code>method.minimum_count</code> of their class. A lower value uses them, and tells the server more about single images.</p>
{% endif %}

{% if scored %}
<h2>Accuracy by task</h2>
<div class="row">
<img alt="Accuracy after each task" src="{{ accuracy_chart }}">
<div class="wide"><table id="matrix">
  <tr><th>After{% for row in results.accuracy %}<th>Task {{ loop.index }}{% endfor %}<th>All
  {% for row in results.accuracy %}
  <tr><th>Task {{ loop.index }}</th>{% for value in row %}{{ heat(value) }}{% endfor %}
    {% for _ in range(loop.revindex0) %}<td></td>{% endfor %}{{ heat(results.overall_accuracy[loop.index0]) }}
  {% endfor %}
</table></div>
</div>
{% endif %}
"""
_EVALUATION = """\
{% macro named(text, cell="th") %}<{{ cell }} class="name" title="{{ text }}"><bdi>{{ text }}</bdi></{{ cell }}>{% endmacro -%}
{% macro folded(id, headings, rows, name_columns=1) %}
  {% for part in (rows[:rows_shown], rows[rows_shown:]) if part %}
  {% if not loop.first %}<details><summary>{{ part | length | thousands }} more</summary>{% endif %}
  <div class="wide"><table{% if loop.first %} id="{{ id }}"{% endif %}>
    <tr>{% for heading in headings %}<th{% if loop.index <= name_columns %} class="name"{% endif %}>{{ heading }}{% endfor %}
    {% for row in part %}<tr>{{ caller(row) }}{% endfor %}
  </table></div>
  {% if not loop.first %}</details>{% endif %}
  {% endfor %}
{% endmacro -%}

{% if evaluation %}
<div class="row">
<section>
<h2>Worst confusions</h2>
<p>{{ mistakes | thousands }} of {{ evaluation.images | thousands }} images got the wrong class.
{% if confusions | length > most_confusions %}The worst {{ most_confusions }} of {{ confusions | length | thousands }} pairs are listed.{% endif %}</p>
{% call(row) folded("confusions", ["Class", "Taken for", "Images", "% of class"], confusions[:most_confusions], 2) %}
  {{ named(row.true) }}{{ named(row.predicted, "td") }}<td>{{ row.images | thousands }}<td>{{ row.percent | percent }}
{% endcall %}
</section>
<section>
<h2>Recall and precision</h2>
<p>Worst first. Recall is the share of a class's images that got its name. Precision is the share of those that got its name which belong to it.
{% if untested %}Classes without images to score on: {{ untested | thousands }}.{% endif %}</p>
{% call(row) folded("classes", ["Class", "Images", "Recall (%)", "Precision (%)"], class_rows) %}
  {{ named(row.name) }}<td>{{ row.images | thousands }}</td>{{ heat(row.recall) }}{{ heat(row.precision) }}
{% endcall %}
</section>
</div>

{% if matrix %}
<h2>Confusion matrix</h2>
<p>A row is the true class, and a column is the model's answer.</p>
<div class="wide"><table id="confusion">
  <tr class="upright"><th></th>{% for class, _ in matrix %}<th title="{{ class }}"><bdi>{{ class }}</bdi></th>{% endfor %}
  {% for class, row in matrix %}
  {% set diagonal, total = loop.index, row | sum %}
  <tr>{{ named(class) }}{% for images in row %}
    {% if images %}<td style="background: hsl({{ 205 if loop.index == diagonal else 10 }} 70% {{ (92 - 35 * images / total) | round }}%)">{{ images }}</td>
    {% else %}<td class="absent">·</td>{% endif %}{% endfor %}
  {% endfor %}
</table></div>
{% endif %}

<h2>Calibration</h2>
<p>On average the model is {{ evaluation.confidence | percent }}% sure and {{ evaluation.accuracy | percent }}% right.
{% if temperature is none %}Its probabilities are not calibrated.
{% else %}Its probabilities were calibrated, with a temperature of {{ "%.3g" | format(temperature) }}.
{% endif %}
Below the diagonal it is too sure. A larger dot stands for more images.</p>
<div class="row">
<img alt="Accuracy against confidence" src="{{ reliability_chart }}">
<div class="wide"><table id="reliability">
  <tr><th>Confidence (%)<th>Images<th>Sure (%)<th>Right (%)
  {% for bin in evaluation.bins %}{% if bin.images %}
  <tr><th>{{ (100 * loop.index0 / loop.length) | round | int }} to {{ (100 * loop.index / loop.length) | round | int }}
    <td>{{ bin.images | thousands }}<td>{{ bin.confidence | percent }}<td>{{ bin.accuracy | percent }}
  {% endif %}{% endfor %}
</table></div>
</div>
{% endif %}

{% if site_rows %}
{% set compared = site_rows | rejectattr("alone", "none") | list %}
<h2>{{ "What each site gained" if compared else "Accuracy by site" }}</h2>
<p>On the site's own test images, worst first.
{% if not compared %}In simulation, <code>report.alone=true</code> adds what it would have reached alone.{% endif %}</p>
{% call(row) folded("sites", ["Site", "Together (%)", "Alone (%)", "Gain (points)"] if compared else ["Site", "Accuracy (%)"], site_rows) %}
  {{ named(row.name) }}{{ heat(row.accuracy) }}
  {% if compared %}{{ heat(row.alone) }}<td>{{ "n/a" if none in (row.accuracy, row.alone) else "%+.1f" | format(row.accuracy - row.alone) }}{% endif %}
{% endcall %}
{% endif %}
"""
_HISTORY = """\
<h2>History</h2>
<div class="row">
{% if history_chart %}<img alt="Accuracy over time" src="{{ history_chart }}">{% endif %}
<section>
{% call(row) folded("history", ["Time (UTC)", "Change", "Added", "Corrected", "Erased"] + (["Accuracy (%)"] if ever_scored else []), history, 2) %}
  <th>{{ row.time[:16] | replace("T", " ") if row.time else "n/a" }}</th>{{ named(([row.kind] + row.about) | join(" "), "td") }}
  {% for count in (row.added, row.corrected, row.erased) %}<td>{{ "n/a" if count is none else count | thousands }}</td>{% endfor %}{{ heat(row.accuracy) if ever_scored else "" }}
{% endcall %}
</section>
</div>
"""
_TRAINING = """\
{% if expertise %}
<h2>Expertise</h2>
<p>Each site's smoothed accuracy (%) by class after task {{ results.accuracy | length }}. The expert is framed.{{ cut }}</p>
<div class="wide"><table id="expertise">
  <tr class="upright"><th></th>{% for label, class in shown %}<th title="{{ class }}"><bdi>{{ class }}</bdi></th>{% endfor %}
  {% for site, scores in expertise.items() %}
  <tr>{{ named(site) }}{% for label, class in shown %}
    {% if scores[label] is none %}<td class="absent">·</td>
    {% else %}<td {% if experts[class] == site %}class="expert" {% endif -%}
      style="background: hsl(150 50% {{ (97 - 45 * scores[label]) | round }}%)">{{ (100 * scores[label]) | round | int }}</td>
    {% endif %}{% endfor %}
  {% endfor %}
</table></div>
{% endif %}

{% if gallery %}
<h2>Synthetic images</h2>
<p>Made on the server from the models alone.{{ cut }}</p>
<div class="gallery">
  {% for class, strip in gallery %}<figure><img alt="" src="{{ strip }}"><figcaption>{{ class }}</figcaption></figure>{% endfor %}
</div>
{% endif %}

{% if budgets %}
<h2>Forgetting and replay budgets</h2>
<p>Images of each old task in a site's buffer. In brackets is the forgetting weight: one over the accuracy that
the site kept in profiling.</p>
<div class="row">
{% for task, sites, weights in budgets %}
<div class="wide"><table>
  <tr><th>In task {{ task + 1 }}{% for old in range(task) %}<th>Task {{ old + 1 }}{% endfor %}
  {% for site, row in sites.items() %}
  <tr>{{ named(site) }}{% for images in row %}
    <td style="background: hsl(30 90% {{ (97 - 35 * images / (row | sum)) | round }}%)">{{ images }}
    {%- if site in weights %} ({{ "%.1f" | format(weights[site][loop.index0]) }}){% endif %}</td>{% endfor %}
  {% endfor %}
</table></div>
{% endfor %}
</div>
{% endif %}

<h2>Training, time and traffic</h2>
<div class="row">
{% if loss_chart %}<img alt="Training loss by round" src="{{ loss_chart }}">{% endif %}
<div class="wide"><table id="phases">
  <tr><th>Phase<th>Seconds<th>To the sites<th>From the sites
  {% for phase, seconds in results.seconds.items() %}
  {% set traffic = results.bytes if phase == "total" else results.bytes_by_phase.get(phase, {}) %}
  <tr><th>{{ phases.get(phase, phase) }}<td>{{ "%.1f" | format(seconds) }}
    <td>{{ traffic.get("down", 0) | filesizeformat }}<td>{{ traffic.get("up", 0) | filesizeformat }}
  {% endfor %}
</table></div>
</div>

<h2>Classes</h2>
<details{{ "" if cut else " open" }}><summary>By task</summary>
<ol>{% for task in results.tasks %}<li>{% for domain in results.domains[loop.index0] %}<b><bdi>{{ domain }}</bdi></b>: {% endfor %}{% for class in task %}<bdi>{{ class }}</bdi>{{ "" if loop.last else " · " }}{% endfor %}
{% endfor %}</ol></details>
</html>
"""
REPORT = _OVERVIEW + _EVALUATION + _HISTORY + _TRAINING

COMPARISON = """\
{% for heading, pictures, rows in sections %}
{% if heading %}<h2>{{ heading }}</h2>{% endif %}
{% for name, picture in pictures.items() %}<img alt="{{ name }}" src="{{ picture }}">{% endfor %}
<div class="wide"><table>
  <tr><th>Run<th>Final accuracy<th>Average accuracy<th>Forgetting<th>Seconds<th>Traffic, MB<th>Runs
  {% for label, (colour, _, sign), cells in rows %}
  <tr><th><span style="color: {{ colour }}">{{ sign }}</span> <bdi>{{ label }}</bdi>
    {% for cell in cells %}<td>{{ cell or "n/a" }}{% endfor %}
  {% endfor %}
</table></div>
{% endfor %}
</html>
"""
